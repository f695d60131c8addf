import type { Runtime } from "@varve/runtime";
import Fastify, { type FastifyBaseLogger, type FastifyInstance, LogController } from "fastify";
import type { ZodTypeProvider } from "fastify-type-provider-zod";
import { z } from "zod";
import { DEFAULT_TEAM } from "../keys/caller.ts";
import { BODY_BYTES_MAX, readJsonBodies } from "./bodies.ts";
import { errorBody, HttpError, retryHeaders } from "./errors.ts";
import { useSchemas } from "./openapi.ts";
import { addRoutes } from "./routes.ts";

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
    exposeHeadRoutes: false,
    routerOptions: { maxParamLength: PARAMETER_CHARACTERS_MAX },
    frameworkErrors: (error, _request, reply) => {
      reply.raw
        .writeHead(400, { "content-type": "application/json" })
        .end(JSON.stringify({ code: 400, message: error.message }));
    },
  }).withTypeProvider<ZodTypeProvider>();

  readJsonBodies(app);
  app.decorateRequest("caller");
  app.addHook("onRequest", async (request) => {
    const { access } = request.routeOptions.config;
    if (access === "open" || access === "token") return;
    request.caller = { team: DEFAULT_TEAM, admin: true };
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
    return reply.code(body.code).headers(retryHeaders(body)).send(body);
  });
  app.setNotFoundHandler((request) => {
    throw new HttpError(404, `This server has no route ${request.method} ${request.url.split("?")[0]}.`);
  });

  await useSchemas(app);
  const health = { summary: "Whether the server answers", response: { 200: z.object({ status: z.literal("ok") }) } };
  app.get("/health", { config: { access: "open" }, schema: health }, async () => ({ status: "ok" as const }));
  addRoutes(app, { runtime, domain });
  await app.ready();
  return app;
}
