// What can be done to one sandbox.
import type { SandboxInfo } from "@varve/runtime";
import { z } from "zod";
import { ownSandbox, type SandboxRequest } from "../keys/sandboxes.ts";
import { type Api, domainFor, noContent, type RouteContext } from "./api.ts";
import { networkUpdateSchema, policyOf } from "./create-requests.ts";
import { errorBody, errorSchema, pausedAsNotFound } from "./errors.ts";
import { extensionParams, sandboxParameter as params, retentionSeconds, seconds } from "./requests.ts";
import { connection, connectionSchema, detail, detailSchema } from "./views.ts";

/** E2B's defaults, in seconds, for its two generations of routes. */
export const TIMEOUT = { older: 15, v2: 300 };
const REFRESH_SECONDS_MAX = 3600;
const FORK_CHILDREN_MAX = 100;

const SANDBOX = "/sandboxes/:sandboxID";
const done = { 204: noContent };
const memory = z.boolean().nullish();
const connectSchema = z.object({ timeout: seconds.nullish(), memory });

export function addSandboxRoutes(api: Api, context: RouteContext): void {
  const { sandboxes } = context.runtime;
  const { id: nodeId } = context.runtime.node();
  const own = (request: SandboxRequest): Promise<SandboxInfo> => ownSandbox(sandboxes, request);
  const idOf = async (request: SandboxRequest): Promise<string> => (await own(request)).id;

  api.get(
    SANDBOX,
    { schema: { summary: "Describe a sandbox", params, response: { 200: detailSchema } } },
    async (request) => detail(await own(request), nodeId, domainFor(context, request)),
  );

  api.delete(SANDBOX, { schema: { summary: "Kill a sandbox", params, response: done } }, async (request, reply) => {
    await sandboxes.kill(await idOf(request));
    return reply.code(204).send();
  });

  for (const prefix of ["", "/v2"]) {
    const summary = "Resume a sandbox if it is paused (201), and extend its deadline";
    const schema = { summary, params, body: connectSchema, response: { 200: connectionSchema, 201: connectionSchema } };
    api.post(`${prefix}${SANDBOX}/connect`, { schema }, async (request, reply) => {
      const { timeout, memory } = request.body;
      const options = { timeoutMs: 1000 * (timeout ?? TIMEOUT.v2), memory: memory ?? true };
      const { sandbox, resumed } = await sandboxes.connect(await idOf(request), options);
      return reply.code(resumed ? 201 : 200).send(connection(sandbox, domainFor(context, request)));
    });
  }

  const resumeSchema = connectSchema.extend({ autoPause: z.boolean().nullish() });
  api.post(
    `${SANDBOX}/resume`,
    { schema: { summary: "Resume a sandbox", params, body: resumeSchema, response: { 201: connectionSchema } } },
    async (request, reply) => {
      const { timeout, memory, autoPause } = request.body;
      const { id, onTimeout } = await own(request);
      const sandbox = await sandboxes.resume(id, {
        timeoutMs: 1000 * (timeout ?? TIMEOUT.older),
        memory: memory ?? true,
        onTimeout: autoPause === false ? "kill" : autoPause && onTimeout === "kill" ? "pause" : onTimeout,
      });
      return reply.code(201).send(connection(sandbox, domainFor(context, request)));
    },
  );

  api.post(
    `${SANDBOX}/pause`,
    { schema: { summary: "Pause a sandbox", params, body: z.object({ memory }), response: done } },
    async (request, reply) => {
      await sandboxes.pause(await idOf(request), { memory: request.body.memory ?? true });
      return reply.code(204).send();
    },
  );

  api.post(
    `${SANDBOX}/timeout`,
    { schema: { summary: "Set the deadline, from now", params, body: z.object({ timeout: seconds }), response: done } },
    async (request, reply) => {
      await sandboxes.setTimeout(await idOf(request), 1000 * request.body.timeout).catch(pausedAsNotFound);
      return reply.code(204).send();
    },
  );

  const refreshSchema = z.object({ duration: seconds.max(REFRESH_SECONDS_MAX).nullish() });
  api.post(
    `${SANDBOX}/refreshes`,
    { schema: { summary: "Extend the deadline", params, body: refreshSchema, response: done } },
    async (request, reply) => {
      const timeoutMs = 1000 * (request.body.duration ?? TIMEOUT.older);
      await sandboxes.setTimeout(await idOf(request), timeoutMs, { onlyExtend: true }).catch(pausedAsNotFound);
      return reply.code(204).send();
    },
  );

  const retentionSchema = z.object({ pausedRetentionSeconds: retentionSeconds });
  api.put(
    `${SANDBOX}/paused-retention`,
    { schema: { summary: "Set how long a sandbox may stay paused", params, body: retentionSchema, response: done } },
    async (request, reply) => {
      const { pausedRetentionSeconds: seconds } = request.body;
      await sandboxes.setRetention(await idOf(request), seconds === null ? undefined : 1000 * seconds);
      return reply.code(204).send();
    },
  );

  const forkSchema = z.object({ count: z.int().min(1).max(FORK_CHILDREN_MAX).nullish(), timeout: seconds.nullish() });
  const children = z.array(z.union([z.object({ sandbox: connectionSchema }), z.object({ error: errorSchema })]));
  api.post(
    `${SANDBOX}/fork`,
    { schema: { summary: "Start copies of a running sandbox", params, body: forkSchema, response: { 201: children } } },
    async (request, reply) => {
      const { count, timeout } = request.body;
      const options = { count: count ?? 1, timeoutMs: 1000 * (timeout ?? TIMEOUT.older) };
      const results = (await sandboxes.fork(await idOf(request), options)).map((outcome) =>
        outcome.status === "fulfilled"
          ? { sandbox: connection(outcome.value, domainFor(context, request)) }
          : { error: errorBody(outcome.reason, request.log) },
      );
      return reply.code(201).send(results);
    },
  );

  api.put(
    `${SANDBOX}/network`,
    { schema: { summary: "Replace what a sandbox may reach", params, body: networkUpdateSchema, response: done } },
    async (request, reply) => {
      await sandboxes.setNetwork(await idOf(request), policyOf(request.body));
      return reply.code(204).send();
    },
  );

  const response = { 200: z.record(z.string(), z.unknown()) };
  api.get(
    `${SANDBOX}/custom-extension-params`,
    { schema: { summary: "Read the extension's parameters", params, response } },
    async (request) => (await own(request)).extensionParams ?? {},
  );

  api.patch(
    `${SANDBOX}/custom-extension-params`,
    { schema: { summary: "Have the extension change its parameters", params, body: extensionParams, response } },
    async (request) => sandboxes.patchExtensionParams(await idOf(request), request.body),
  );
}
