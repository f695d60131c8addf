// Requests that every node must answer.
import type { ClientRequest } from "node:http";
import { createInterface } from "node:readline";
import { HttpError, splitUrl } from "@varve/e2b-api/internal";
import { asJson, cutShort, type Exchange, type Whole, wholeOf } from "./exchange.ts";
import type { Fleet } from "./fleet.ts";
import { MERGES, sumOf } from "./merges.ts";
import type { Merge } from "./routes.ts";
import { type Answer, type Message, NoAnswer, type Upstream } from "./upstream.ts";

export const MISSING_HEADER = "x-varve-missing-nodes";
/** Keeps the header within what clients read. */
const MISSING_NAMED_MAX = 200;
const LIST_MS = 5000;
const HEARTBEAT_MS = 15_000;
/** Each reads the whole repository. */
const CONCURRENT_JOBS = 4;

const missingHeaders = (ids: readonly string[]): Record<string, string> =>
  ids.length > 0 ? { [MISSING_HEADER]: ids.toSorted().slice(0, MISSING_NAMED_MAX).join(",") } : {};

/** The client's request, for one of many nodes. */
function copyOf({ method, url, headers }: Exchange, body: Buffer | undefined, signal: AbortSignal): Message {
  const write = (request: ClientRequest): void => {
    const abort = (): void => void request.destroy(signal.reason);
    if (signal.aborted) abort();
    signal.addEventListener("abort", abort);
    request.once("close", () => signal.removeEventListener("abort", abort)).end(body);
  };
  return { method, url, headers, write };
}

async function wholeBody({ body }: Exchange): Promise<Buffer> {
  const whole = await body.gather();
  if (!whole) throw new HttpError(413, "Request body is too large");
  return whole;
}

export async function answerMerged(exchange: Exchange, merge: Merge, fleet: Fleet): Promise<void> {
  const body = await wholeBody(exchange);
  const ask = async (node: Upstream): Promise<Whole & { answer: Answer }> => {
    const message = copyOf(exchange, body, AbortSignal.timeout(LIST_MS));
    const answer = await node.send(message).catch((error) => {
      if (error instanceof NoAnswer && error.wasIdle) return node.send(message);
      throw error;
    });
    return { ...(await wholeOf(answer)), answer };
  };
  await fleet.refreshIfQuick();
  const outcomes = await fleet.onEach(ask);
  const answers = outcomes.flatMap(({ value }) => value ?? []);
  const good = answers.filter(({ status }) => status === 200);
  const refusal =
    answers.find(({ status }) => status >= 400 && status < 500) ?? (good.length > 0 ? undefined : answers[0]);
  if (refusal) return exchange.answer(refusal);
  if (good.length === 0)
    throw new HttpError(503, "No node of the cluster answers. Try again shortly.", "NODE_UNREACHABLE");
  const parts = good.map(({ body, answer }) => ({
    body: JSON.parse(body.toString()) as never,
    headers: answer.reply.headers,
  }));
  const merged = MERGES[merge](parts, splitUrl(exchange.url).query);
  const missing = outcomes.filter(({ value }) => value?.status !== 200).map(({ id }) => id);
  exchange.answer(asJson(200, merged.body, { ...merged.headers, ...missingHeaders(missing) }));
}

interface Collection {
  readonly expiredTemplates: readonly string[];
  readonly expiredImageLayers: number;
  readonly repositoryBlobs: number;
  readonly repositoryBytes: number;
  readonly localBytes: number;
}

interface Usage {
  readonly local: Record<string, number>;
}

/** The repository is one, and each node has local files. */
const TOTALS: Record<"gc" | "df", (results: never[], dryRun: boolean) => object> = {
  df: (results: Usage[]) => ({ ...results[0], local: sumOf(results.map(({ local }) => local)) }),
  gc(results: Collection[], dryRun) {
    // In a dry run, each node counts the same garbage.
    const shared = dryRun ? results.slice(0, 1) : results;
    return {
      expiredTemplates: [...new Set(shared.flatMap(({ expiredTemplates }) => expiredTemplates))],
      ...sumOf(shared.map(({ expiredTemplates: _names, ...counts }) => counts)),
      localBytes: results.reduce((sum, { localBytes }) => sum + localBytes, 0),
    };
  },
};

/** Yields a job's lines, and fails if they are cut short. */
export async function* linesOf(answer: Answer): AsyncGenerator<string> {
  const { reply } = answer;
  const lines = createInterface({ input: reply });
  reply.once("close", () => lines.close());
  if (!reply.destroyed) yield* lines;
  if (!reply.complete) throw cutShort(answer);
}

async function outcomeOf(answer: Answer): Promise<{ result?: object; error?: object }> {
  let last = "{}";
  for await (const line of linesOf(answer)) last = line;
  return JSON.parse(last);
}

/** Lets the node that has begun the job finish, and then runs it on the others. */
export async function answerJob(exchange: Exchange, job: "gc" | "df", first: Answer, fleet: Fleet): Promise<void> {
  const body = await wholeBody(exchange);
  const left = new AbortController();
  exchange.client.once("close", () => left.abort());
  const others = fleet.members.filter(({ id }) => id !== first.node.id);
  const send = exchange.answerInLines(missingHeaders(others.map(({ id }) => id).filter((id) => !fleet.isSound(id))));
  using _heartbeat = setInterval(() => send("{}"), HEARTBEAT_MS);
  const { result, error } = await outcomeOf(first);
  if (result) {
    const run = async (node: Upstream): Promise<object | undefined> =>
      (await outcomeOf(await node.send(copyOf(exchange, body, left.signal)))).result;
    const outcomes = await fleet.onEach(run, others, CONCURRENT_JOBS);
    const results = [result, ...outcomes.flatMap(({ value }) => value ?? [])] as never[];
    const missingNodes = outcomes.filter(({ value }) => !value).map(({ id }) => id);
    const total = TOTALS[job](results, JSON.parse(body.toString() || "{}")?.dryRun === true);
    send(JSON.stringify({ result: { ...total, ...(missingNodes.length > 0 && { missingNodes }) } }));
  } else send(JSON.stringify({ error }));
  exchange.client.end();
}
