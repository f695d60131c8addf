import { once } from "node:events";
import type { FastifyReply } from "fastify";
import { z } from "zod";
import { claimName, teamOfName, usableTemplate } from "../keys/names.ts";
import { type Api, type RouteContext, whenClientLeaves } from "./api.ts";
import { errorBody, errorSchema } from "./errors.ts";
import { imageSource, reference, shapeFields, shapeOf } from "./requests.ts";
import { snapshotView } from "./views.ts";

const HEARTBEAT_MS = 15_000;
const PROGRESS_MS = 100;

const lineSchema = z
  .object({
    progress: z.looseObject({ label: z.string() }),
    item: z.unknown(),
    result: z.unknown(),
    error: errorSchema,
  })
  .partial();
const response = { 200: { content: { "application/x-ndjson": { schema: lineSchema } } } };

interface Job {
  /** Aborts when the client has gone. */
  readonly signal: AbortSignal;
  progress(progress: { readonly label: string }): void;
  /** Sends one of many results, and waits for a slow client. */
  item(item: object): Promise<void>;
}

/** Work that may take minutes answers at once, with a line of JSON for each step and a last one with the outcome. */
async function runJob(reply: FastifyReply, run: (job: Job) => Promise<unknown>): Promise<void> {
  const signal = whenClientLeaves(reply);
  const stream = reply.hijack().raw.writeHead(200, { "content-type": "application/x-ndjson" });
  stream.flushHeaders();
  const send = (line: z.infer<typeof lineSchema>): boolean => stream.write(`${JSON.stringify(line)}\n`);
  using _heartbeat = setInterval(() => send({}), HEARTBEAT_MS);
  let last = { label: "", at: 0 };
  const progress: Job["progress"] = (step) => {
    if (step.label === last.label && (Date.now() - last.at < PROGRESS_MS || stream.writableNeedDrain)) return;
    last = { label: step.label, at: Date.now() };
    send({ progress: step });
  };
  const item: Job["item"] = async (item) => {
    if (!send({ item })) await once(stream, "drain", { signal });
  };
  try {
    send({ result: await run({ signal, progress, item }) });
  } catch (error) {
    if (!signal.aborted) send({ error: errorBody(error, reply.log) });
  }
  stream.end();
}

/** Varve's own routes, for what E2B has none. */
export function addJobRoutes(api: Api, { runtime }: RouteContext): void {
  const { snapshots } = runtime;
  const config = { access: "admin" } as const;

  const pullSchema = z.object({ image: imageSource, name: reference, ...shapeFields });
  api.post(
    "/varve/pull",
    { schema: { summary: "Make a template of an image", body: pullSchema, response } },
    async ({ body, caller }, reply) => {
      const team = teamOfName(caller, body.name);
      const request = {
        source: body.image,
        name: claimName(snapshots, caller, team, body.name),
        team,
        ...shapeOf(body),
      };
      await runJob(reply, async ({ signal, progress: onProgress }) =>
        snapshotView(await snapshots.pull({ ...request, anonymous: !caller.admin, signal, onProgress })),
      );
    },
  );

  const exportSchema = z.object({ snapshot: reference, destination: imageSource });
  api.post(
    "/varve/export",
    { schema: { summary: "Publish a snapshot's disk as an image", body: exportSchema, response } },
    async ({ body, caller }, reply) => {
      const { id } = await usableTemplate(snapshots, caller, body.snapshot);
      await runJob(reply, async ({ signal }) => ({
        digest: await snapshots.export(id, body.destination, signal, { anonymous: !caller.admin }),
      }));
    },
  );

  const diffSchema = z.object({ from: reference, to: reference });
  api.post(
    "/varve/diff",
    { schema: { summary: "List the files that differ between two snapshots", body: diffSchema, response } },
    async ({ body, caller }, reply) => {
      const from = await usableTemplate(snapshots, caller, body.from);
      const to = await usableTemplate(snapshots, caller, body.to);
      await runJob(reply, async ({ signal, item }) => {
        for await (const change of snapshots.diff(from.id, to.id, signal)) await item(change);
        return {};
      });
    },
  );

  const expiry = z.strictObject({ unusedForMs: z.int().min(0).optional(), totalBytes: z.int().min(0).optional() });
  // Strict, or a misspelt dry run would delete.
  const collectSchema = z.strictObject({ dryRun: z.boolean().optional(), expiry: expiry.optional() });
  api.post(
    "/varve/gc",
    { config, schema: { summary: "Free what nothing refers to", body: collectSchema, response } },
    ({ body }, reply) => runJob(reply, () => runtime.collect(body)),
  );

  api.post("/varve/df", { config, schema: { summary: "Measure the storage", response } }, (_request, reply) =>
    runJob(reply, () => runtime.usage()),
  );
}
