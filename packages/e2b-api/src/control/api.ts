// What a file of routes needs. A route's zod schemas check its requests, type its handler and describe it in OpenAPI.
import type { Runtime } from "@varve/runtime";
import type {
  FastifyBaseLogger,
  FastifyInstance,
  FastifyReply,
  FastifyRequest,
  RawReplyDefaultExpression,
  RawRequestDefaultExpression,
  RawServerDefault,
} from "fastify";
import type { ZodTypeProvider } from "fastify-type-provider-zod";
import { z } from "zod";
import type { Caller } from "../keys/caller.ts";
import type { ClusterLink } from "./cluster.ts";
import { DOMAIN_HEADER, TOKEN_HEADER } from "./cluster-headers.ts";
import { HttpError } from "./errors.ts";

/**
 * Who may call a route: any key (the default), an admin key, or anybody. A `token` route takes no key, and itself
 * checks a token or a signature, with 401 for a bad one.
 */
export type Access = "team" | "admin" | "token" | "open";

declare module "fastify" {
  interface FastifyContextConfig {
    access?: Access;
    /** Set by `addStreamingRoutes`. */
    streamsBody?: boolean;
  }
  interface FastifyRequest {
    /** Only on routes that take a key. */
    caller: Caller;
  }
}

export type Api = FastifyInstance<
  RawServerDefault,
  RawRequestDefaultExpression,
  RawReplyDefaultExpression,
  FastifyBaseLogger,
  ZodTypeProvider
>;

export interface RouteContext {
  readonly runtime: Runtime;
  /** Sandboxes' ports are at `PORT-ID.DOMAIN`. */
  readonly domain: string;
  readonly cluster?: ClusterLink;
}

/** A client that came through a gateway must reach its sandboxes' ports through that too. */
export function domainFor({ domain, cluster }: RouteContext, { headers }: Pick<FastifyRequest, "headers">): string {
  const given = headers[DOMAIN_HEADER];
  return typeof given === "string" && cluster?.isToken(headers[TOKEN_HEADER]) ? given : domain;
}

/** The schema of a 204. */
export const noContent = z.undefined().describe("Done");

/** Routes that read `request.raw` themselves. A body may have any type and size, and take any time while it moves. */
export function addStreamingRoutes(api: Api, add: (api: Api) => void): void {
  api.register(async (scope) => {
    scope.removeAllContentTypeParsers();
    scope.addContentTypeParser("*", (_request, _payload, done) => done(null));
    scope.addHook("onRoute", (route) => {
      route.config = { ...route.config, streamsBody: true };
    });
    add(scope.withTypeProvider<ZodTypeProvider>());
  });
}

/** Aborts if the client goes away before it has its answer. */
export function whenClientLeaves({ raw: response }: FastifyReply): AbortSignal {
  const gone = new AbortController();
  const abort = (): void => {
    if (!response.writableFinished) gone.abort(new HttpError(499, "The client went away."));
  };
  if (response.closed) abort();
  else response.once("close", abort);
  return gone.signal;
}
