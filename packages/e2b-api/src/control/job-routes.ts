import { once } from "node:events";
import type { Runtime } from "@varve/runtime";
import type { FastifyInstance } from "fastify";
import { z } from "zod";
import { errorBody } from "./errors.ts";
import { reference } from "./requests.ts";
import { snapshotView } from "./views.ts";

const HEARTBEAT_MS = 15_000;
const PROGRESS_MS = 100;

const image = z.string().min(1).max(4096);
const positive = z.int().positive();

interface Job {
  /** Aborts when the client has gone. */
  readonly signal: AbortSignal;
  progress(progress: { readonly label: string }): void;
  /** Sends one of many results, and waits for a slow client. */
  item(item: object): Promise<void>;
}

/** Work that may take minutes answers at once, with a line of JSON for each step and a last one with the outcome. */
function addJob<Input>(
  app: FastifyInstance,
  path: string,
  schema: z.ZodType<Input>,
  run: (input: Input, job: Job) => Promise<unknown>,
): void {
  app.post(path, async (request, reply) => {
    const input = schema.parse(request.body ?? {});
    const response = reply.hijack().raw.writeHead(200, { "content-type": "application/x-ndjson" });
    response.flushHeaders();
    const gone = new AbortController();
    response.once("close", () => gone.abort());
    const send = (line: object): boolean => response.write(`${JSON.stringify(line)}\n`);
    using _heartbeat = setInterval(() => send({}), HEARTBEAT_MS);
    let last = { label: "", at: 0 };
    const progress: Job["progress"] = (step) => {
      if (step.label === last.label && (Date.now() - last.at < PROGRESS_MS || response.writableNeedDrain)) return;
      last = { label: step.label, at: Date.now() };
      send({ progress: step });
    };
    const item: Job["item"] = async (item) => {
      if (!send({ item })) await once(response, "drain", { signal: gone.signal });
    };
    try {
      send({ result: await run(input, { signal: gone.signal, progress, item }) });
    } catch (error) {
      if (!gone.signal.aborted) send({ error: errorBody(error, request.log) });
    }
    response.end();
  });
}

/** Varve's own routes, for what E2B has none. */
export function addJobRoutes(app: FastifyInstance, runtime: Runtime): void {
  const { snapshots } = runtime;
  const pullSchema = z.object({
    image,
    name: reference,
    cpuCount: positive.optional(),
    memoryMB: positive.optional(),
    diskSizeMB: positive.max(2 ** 21).optional(),
  });
  addJob(app, "/varve/pull", pullSchema, async ({ image: source, name, cpuCount, memoryMB, diskSizeMB }, job) => {
    const shape = { cpuCount, memoryMiB: memoryMB, diskMiB: diskSizeMB };
    return snapshotView(await snapshots.pull({ source, name, ...shape, signal: job.signal, onProgress: job.progress }));
  });

  addJob(app, "/varve/export", z.object({ snapshot: reference, destination: image }), async (input, { signal }) => ({
    digest: await snapshots.export(input.snapshot, input.destination, signal),
  }));

  addJob(app, "/varve/diff", z.object({ from: reference, to: reference }), async ({ from, to }, job) => {
    for await (const change of snapshots.diff(from, to, job.signal)) await job.item(change);
    return {};
  });

  const expiry = z.object({ unusedForMs: z.int().min(0).optional(), totalBytes: z.int().min(0).optional() });
  addJob(app, "/varve/gc", z.object({ dryRun: z.boolean().optional(), expiry: expiry.optional() }), (input) =>
    runtime.collect(input),
  );

  addJob(app, "/varve/df", z.object({}), () => runtime.usage());
}
