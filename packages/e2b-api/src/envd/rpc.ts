// Serves the Connect services over node:http.

import type { DescMethod, DescService } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import { REQUEST_ID_HEADER } from "../observe/request-log.ts";
import type { Call, Caller, Service } from "./call.ts";
import { Codec, endOfStream, envelopeOf, jsonOf, statusOf, timeoutOf } from "./connect.ts";
import { SandboxHttpError, toConnectError } from "./errors.ts";
import { createFilesystemService } from "./filesystem-service.ts";
import { Filesystem } from "./gen/filesystem_pb.ts";
import { Process } from "./gen/process_pb.ts";
import { Tree } from "./gen/tree_pb.ts";
import { drained, type Exchange, sendJson } from "./http.ts";
import { createProcessService } from "./process-service.ts";
import type { Logger, SandboxDirectory } from "./sandboxes.ts";
import { treeService } from "./tree-service.ts";
import type { PolledWatchers } from "./watchers.ts";

/** A longer timer would fire at once. The client keeps such a deadline too, and the agent a command's. */
const TIMER_MS_MAX = 2 ** 31 - 1;

interface Handler {
  readonly method: DescMethod;
  run(input: unknown, call: Call): unknown;
}

/** Stops waiting, but the work goes on. */
function unlessAborted<Result>(work: Result | Promise<Result>, signal: AbortSignal): Promise<Result> {
  return new Promise((resolve, reject) => {
    signal.addEventListener("abort", () => reject(signal.reason));
    Promise.resolve(work).then(resolve, reject);
  });
}

export class Rpc {
  readonly #handlers = new Map<string, Handler>();
  readonly #logger: Logger;

  constructor(sandboxes: SandboxDirectory, watchers: PolledWatchers, logger: Logger) {
    this.#logger = logger;
    this.#add(Process, createProcessService(sandboxes));
    this.#add(Filesystem, createFilesystemService(watchers));
    this.#add(Tree, treeService);
  }

  has(path: string): boolean {
    return this.#handlers.has(path);
  }

  async serve(path: string, exchange: Exchange, caller: Caller): Promise<void> {
    const { request, response } = exchange;
    const handler = this.#handlers.get(path);
    if (!handler) throw new SandboxHttpError(404, `envd has no ${path}.`);
    const kind = handler.method.methodKind;
    const codec = new Codec(request, handler.method);
    const over = new AbortController();
    exchange.signal.addEventListener("abort", () => over.abort(exchange.signal.reason));
    exchange.signal.throwIfAborted();
    // Nothing is sent before the first message.
    if (kind !== "unary") response.writeHead(200, { "content-type": codec.contentType });
    let deadline: NodeJS.Timeout | undefined;
    try {
      const timeoutMs = timeoutOf(request);
      if (timeoutMs !== undefined && timeoutMs <= TIMER_MS_MAX) {
        const late = (): void => over.abort(new ConnectError("The call timed out.", Code.DeadlineExceeded));
        deadline = setTimeout(late, timeoutMs);
      }
      const input = kind === "client_streaming" ? codec.readEach() : await unlessAborted(codec.readOne(), over.signal);
      const work = handler.run(input, { ...caller, request, timeoutMs, signal: over.signal });
      // A stream of replies must be read even if it comes late, for that is what frees its source.
      const output = await (kind === "server_streaming" ? work : unlessAborted(work, over.signal));
      if (kind === "unary") {
        const body = codec.encode(output as object);
        response.writeHead(200, { "content-type": codec.contentType, "content-length": body.length }).end(body);
        return;
      }
      for await (const reply of kind === "server_streaming" ? (output as AsyncIterable<object>) : [output as object]) {
        if (!response.write(envelopeOf(codec.encode(reply)))) await drained(exchange, Infinity);
      }
      response.end(endOfStream());
    } catch (error) {
      if (exchange.signal.aborted) return;
      const refusal = this.#explain(over.signal.aborted ? over.signal.reason : error, handler.method, caller, exchange);
      if (kind === "unary") sendJson(response, statusOf(refusal), jsonOf(refusal));
      else response.end(endOfStream(refusal));
    } finally {
      clearTimeout(deadline);
    }
  }

  #add<Description extends DescService>(description: Description, service: Service<Description>): void {
    for (const method of description.methods) {
      const run = service[method.localName] as Handler["run"];
      this.#handlers.set(`/${description.typeName}/${method.name}`, { method, run });
    }
  }

  #explain(error: unknown, method: DescMethod, { sandboxId }: Caller, { request }: Exchange): ConnectError {
    const requestId = request.headers[REQUEST_ID_HEADER];
    const known = toConnectError(error);
    if (!known) this.#logger.error({ err: error, method: method.name, requestId, sandboxId }, "envd failed");
    return known ?? new ConnectError("The server failed. Its log says why.", Code.Internal);
  }
}
