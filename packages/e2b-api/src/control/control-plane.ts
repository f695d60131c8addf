import type { Runtime } from "@varve/runtime";
import Fastify, { type FastifyBaseLogger, type FastifyInstance, LogController } from "fastify";
import { errorBody, HttpError } from "./errors.ts";
import { addJobRoutes } from "./job-routes.ts";
import { addSandboxRoutes } from "./sandbox-routes.ts";
import { addSnapshotRoutes } from "./snapshot-routes.ts";

const BODY_BYTES_MAX = 2 ** 20;
const PARAMETER_CHARACTERS_MAX = 1024;

export interface ControlPlaneOptions {
  readonly runtime: Runtime;
  readonly isApiKey: (text: string) => boolean;
  /** Sandboxes' ports are at `PORT-ID.DOMAIN`. */
  readonly domain: string;
  readonly logger: FastifyBaseLogger;
}

export async function createControlPlane({
  runtime,
  isApiKey,
  domain,
  logger,
}: ControlPlaneOptions): Promise<FastifyInstance> {
  const app = Fastify({
    loggerInstance: logger,
    logController: new LogController({ disableRequestLogging: true }),
    bodyLimit: BODY_BYTES_MAX,
    routerOptions: { maxParamLength: PARAMETER_CHARACTERS_MAX },
    frameworkErrors: (error, _request, reply) => {
      reply.raw
        .writeHead(400, { "content-type": "application/json" })
        .end(JSON.stringify({ code: 400, message: error.message }));
    },
  });

  // Some clients name JSON on a request that has no body.
  const parseJson = app.getDefaultJsonParser("error", "error");
  app.addContentTypeParser<string>("application/json", { parseAs: "string" }, (request, body, done) =>
    body === "" ? done(null, undefined) : parseJson(request, body, done),
  );

  app.addHook("onRequest", async (request) => {
    if (request.routeOptions.url === "/health") return;
    const given = request.headers["x-api-key"];
    if (typeof given === "string" && isApiKey(given)) return;
    const fault = given === undefined ? "The request has no API key" : "The API key is wrong";
    throw new HttpError(
      401,
      `${fault}. Set E2B_API_KEY, or VARVE_API_KEY for the CLI, as 'varve serve' says at its start.`,
    );
  });
  app.setErrorHandler((error, request, reply) => {
    const body = errorBody(error, request.log);
    return reply.code(body.code).send(body);
  });
  app.setNotFoundHandler((request) => {
    throw new HttpError(404, `This server has no route ${request.method} ${request.url.split("?")[0]}.`);
  });

  app.get("/health", async () => ({ status: "ok" }));
  addSandboxRoutes(app, runtime.sandboxes, domain);
  addSnapshotRoutes(app, runtime);
  addJobRoutes(app, runtime);
  await app.ready();
  return app;
}
