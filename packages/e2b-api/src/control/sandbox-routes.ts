import type { Sandboxes } from "@varve/runtime";
import type { FastifyInstance, FastifyRequest } from "fastify";
import { z } from "zod";
import { errorBody } from "./errors.ts";
import { idParameter, metadataFilter, pageFields, pageToken, parseCreate, seconds } from "./requests.ts";
import { connection, detail, listed } from "./views.ts";

/** E2B's defaults, in seconds, for its two generations of routes. */
const TIMEOUT = { older: 15, v2: 300 };

const resumeSchema = z.object({ timeout: seconds.nullish(), memory: z.boolean().nullish() });
const pauseSchema = z.object({ memory: z.boolean().nullish() });
const forkSchema = z.object({ count: z.int().min(1).max(100).nullish(), timeout: seconds.nullish() });
const timeoutSchema = z.object({ timeout: seconds });
const refreshSchema = z.object({ duration: seconds.nullish() });

const olderListSchema = z.object({ metadata: metadataFilter.optional() });
const listSchema = olderListSchema.extend({
  ...pageFields,
  state: z.preprocess(
    (value) =>
      String(value ?? "")
        .split(",")
        .filter(Boolean),
    z.array(z.enum(["running", "paused"])),
  ),
  template: z.string().optional(),
  startedAfter: z.iso.datetime({ offset: true }).transform(Date.parse).optional(),
  order: z.enum(["asc", "desc"]).optional(),
});

const idOf = (request: FastifyRequest): string => idParameter.parse(request.params).id;

export function addSandboxRoutes(app: FastifyInstance, sandboxes: Sandboxes, domain: string): void {
  const resumeOptions = (request: FastifyRequest, defaultTimeout: number): { timeoutMs: number; memory: boolean } => {
    const { timeout, memory } = resumeSchema.parse(request.body ?? {});
    return { timeoutMs: 1000 * (timeout ?? defaultTimeout), memory: memory ?? true };
  };

  for (const [prefix, timeout] of [
    ["", TIMEOUT.older],
    ["/v2", TIMEOUT.v2],
  ] as const) {
    app.post(`${prefix}/sandboxes`, async (request, reply) => {
      const sandbox = await sandboxes.create(parseCreate(request.body, { timeout, alwaysSecure: prefix === "/v2" }));
      return reply.code(201).send(connection(sandbox, domain));
    });
    app.post(`${prefix}/sandboxes/:id/connect`, async (request, reply) => {
      const { sandbox, resumed } = await sandboxes.connect(idOf(request), resumeOptions(request, TIMEOUT.v2));
      return reply.code(resumed ? 201 : 200).send(connection(sandbox, domain));
    });
  }

  app.get("/sandboxes", async (request) =>
    sandboxes.list({ ...olderListSchema.parse(request.query), state: "running" }).map(listed),
  );

  app.get("/v2/sandboxes", async (request, reply) => {
    const { state, limit, nextToken, ...filters } = listSchema.parse(request.query);
    const after = nextToken && { startedAt: nextToken.time, id: nextToken.id };
    const found = sandboxes.list({
      ...filters,
      state: new Set(state).size === 1 ? state[0] : undefined,
      after,
      limit: limit + 1,
    });
    if (found.length > limit) reply.header("X-Next-Token", pageToken(found[limit - 1].startedAt, found[limit - 1].id));
    return found.slice(0, limit).map(listed);
  });

  app.get("/sandboxes/:id", async (request) => detail(await sandboxes.get(idOf(request)), domain));

  app.delete("/sandboxes/:id", async (request, reply) => {
    await sandboxes.kill(idOf(request));
    return reply.code(204).send();
  });

  app.post("/sandboxes/:id/timeout", async (request, reply) => {
    await sandboxes.setTimeout(idOf(request), 1000 * timeoutSchema.parse(request.body).timeout);
    return reply.code(204).send();
  });

  app.post("/sandboxes/:id/refreshes", async (request, reply) => {
    const duration = refreshSchema.parse(request.body ?? {}).duration ?? TIMEOUT.older;
    await sandboxes.setTimeout(idOf(request), 1000 * duration, { onlyExtend: true });
    return reply.code(204).send();
  });

  app.post("/sandboxes/:id/pause", async (request, reply) => {
    await sandboxes.pause(idOf(request), { memory: pauseSchema.parse(request.body ?? {}).memory ?? true });
    return reply.code(204).send();
  });

  app.post("/sandboxes/:id/resume", async (request, reply) => {
    const sandbox = await sandboxes.resume(idOf(request), resumeOptions(request, TIMEOUT.older));
    return reply.code(201).send(connection(sandbox, domain));
  });

  app.post("/sandboxes/:id/fork", async (request, reply) => {
    const { count, timeout } = forkSchema.parse(request.body ?? {});
    const outcomes = await sandboxes.fork(idOf(request), {
      count: count ?? 1,
      timeoutMs: 1000 * (timeout ?? TIMEOUT.older),
    });
    const results = outcomes.map((outcome) =>
      outcome.status === "fulfilled"
        ? { sandbox: connection(outcome.value, domain) }
        : { error: errorBody(outcome.reason, request.log) },
    );
    return reply.code(201).send(results);
  });
}
