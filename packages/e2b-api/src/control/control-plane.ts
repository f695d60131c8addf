import Fastify, { type FastifyBaseLogger, LogController } from "fastify";
import type { ZodTypeProvider } from "fastify-type-provider-zod";
import { requireKeys } from "../keys/authenticate.ts";
import type { Keyring } from "../keys/keyring.ts";
import { addKeyRoutes, addTeamRoutes } from "../keys/routes.ts";
import { REQUEST_ID_HEADER } from "../observe/request-log.ts";
import type { RequestMetrics } from "../observe/request-metrics.ts";
import { type Api, noContent, type RouteContext } from "./api.ts";
import { BODY_BYTES_MAX, readJsonBodies } from "./bodies.ts";
import { errorBody, HttpError, retryHeaders } from "./errors.ts";
import { useSchemas } from "./openapi.ts";
import { addRoutes } from "./routes.ts";

const PARAMETER_CHARACTERS_MAX = 1024;
const SHOWN_PATH_CHARACTERS_MAX = 200;

export async function createControlPlane(
  context: RouteContext,
  keyring: Keyring,
  logger: FastifyBaseLogger,
  metrics: RequestMetrics,
): Promise<Api> {
  const api = Fastify({
    loggerInstance: logger,
    logController: new LogController({ disableRequestLogging: true, requestIdLogLabel: "requestId" }),
    requestIdHeader: REQUEST_ID_HEADER,
    bodyLimit: BODY_BYTES_MAX,
    exposeHeadRoutes: false,
    routerOptions: { maxParamLength: PARAMETER_CHARACTERS_MAX },
    frameworkErrors: (_error, _request, reply) => {
      const message = `The path must be percent-encoded UTF-8, in parts of up to ${PARAMETER_CHARACTERS_MAX} characters.`;
      reply.raw.writeHead(400, { "content-type": "application/json" }).end(JSON.stringify({ code: 400, message }));
    },
  }).withTypeProvider<ZodTypeProvider>();

  readJsonBodies(api);
  metrics.nameRoutes(api);
  requireKeys(api, keyring);
  api.setErrorHandler((error, request, reply) => {
    const { sandboxID: sandboxId } = (request.params ?? {}) as { sandboxID?: string };
    const body = errorBody(error, request.log.child({ sandboxId }));
    return reply.code(body.code).headers(retryHeaders(body)).send(body);
  });
  api.setNotFoundHandler(({ method, url }) => {
    const path = url.split("?")[0].slice(0, SHOWN_PATH_CHARACTERS_MAX);
    throw new HttpError(404, `This server has no route ${method} ${path}.`);
  });
  await useSchemas(api);

  api.route({
    method: ["GET", "HEAD"],
    url: "/health",
    config: { access: "open" },
    schema: { summary: "Whether the server answers", response: { 204: noContent } },
    handler: (_request, reply) => void reply.code(204).send(),
  });
  metrics.addRoute(api);
  addKeyRoutes(api, keyring);
  addTeamRoutes(api, keyring, context.runtime);
  addRoutes(api, context);
  await api.ready();
  return api;
}
