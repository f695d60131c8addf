import { MessageChannel, type MessagePort } from "node:worker_threads";
import type { ByteSource } from "../byte-source.ts";
import type { BlobLoader } from "./blob-loader.ts";
import { CachedSource, type Loader } from "./cached-source.ts";
import { closedError } from "./errors.ts";
import { type SlotMemory, SlotTable } from "./slot-table.ts";

/** Lets one other thread use a cache. Send it there with `port` in the transfer list. */
export interface CacheLink {
  readonly port: MessagePort;
  readonly memory: SlotMemory;
  readonly fd: number;
  readonly tally: Float64Array;
}

type Call =
  | { kind: "open"; handle: number; description: unknown }
  | { kind: "load" | "invalidate"; handle: number; position: number; length: number }
  | { kind: "readAhead"; handle: number; chunk: number }
  | { kind: "close"; handle: number };

interface Reply {
  id: number;
  value?: unknown;
  error?: { message: string; code: unknown };
}

/** Answers another thread's calls on the cache's own. Whatever that thread leaves open is closed when it ends. */
export function serveLink(openLoader: (description: unknown) => Promise<BlobLoader>): {
  near: MessagePort;
  far: MessagePort;
} {
  const { port1: near, port2: far } = new MessageChannel();
  const loaders = new Map<number, BlobLoader>();
  let closed = false;

  async function perform(call: Call): Promise<unknown> {
    if (call.kind === "open") {
      const loader = await openLoader(call.description);
      if (closed) return loader[Symbol.asyncDispose]();
      loaders.set(call.handle, loader);
      return { key: loader.key, blob: { name: loader.blob.name, size: loader.blob.size } };
    }
    const loader = loaders.get(call.handle);
    if (call.kind === "close") return loaders.delete(call.handle) && loader?.[Symbol.asyncDispose]();
    if (!loader) throw closedError();
    return call.kind === "readAhead" ? loader.readAhead(call.chunk) : loader[call.kind](call.position, call.length);
  }

  near.on("message", ({ id, call }: { id: number; call: Call }) => {
    perform(call).then(
      (value) => near.postMessage({ id, value }, value instanceof Uint8Array ? [value.buffer as ArrayBuffer] : []),
      (error: NodeJS.ErrnoException) => near.postMessage({ id, error: { message: error.message, code: error.code } }),
    );
  });
  near.on("close", () => {
    closed = true;
    for (const loader of loaders.values()) void loader[Symbol.asyncDispose]();
  });
  near.unref();
  return { near, far };
}

/** A cache as seen from a thread that does not own it. */
export class CacheClient<Description> implements Disposable {
  readonly #link: CacheLink;
  readonly #table: SlotTable;
  readonly #calls = new Map<number, PromiseWithResolvers<unknown>>();
  #serial = 0;
  #closed = false;

  constructor(link: CacheLink) {
    this.#link = link;
    this.#table = new SlotTable(link.memory);
    link.port.on("message", ({ id, value, error }: Reply) => {
      const call = this.#calls.get(id);
      this.#calls.delete(id);
      if (this.#calls.size === 0) link.port.unref();
      if (error) call?.reject(Object.assign(new Error(error.message), { code: error.code }));
      else call?.resolve(value);
    });
    link.port.on("close", () => {
      this.#closed = true;
      for (const call of this.#calls.values()) call.reject(closedError());
    });
    link.port.unref();
  }

  /** Opens the blob that the owner makes of `description`. */
  async open(description: Description): Promise<ByteSource> {
    const handle = this.#serial++;
    const opened = (await this.#call({ kind: "open", handle, description })) as Pick<Loader, "key" | "blob">;
    const tell = (call: Call): Promise<unknown> => this.#call(call).catch(() => undefined);
    return new CachedSource(
      this.#table,
      this.#link.fd,
      {
        ...opened,
        load: (position, length) => this.#call({ kind: "load", handle, position, length }) as Promise<Uint8Array>,
        readAhead: (chunk) => void tell({ kind: "readAhead", handle, chunk }),
        invalidate: async (position, length) =>
          void (await this.#call({ kind: "invalidate", handle, position, length })),
        [Symbol.asyncDispose]: async () => void (await tell({ kind: "close", handle })),
      },
      this.#link.tally,
    );
  }

  [Symbol.dispose](): void {
    this.#link.port.close();
  }

  #call(call: Call): Promise<unknown> {
    if (this.#closed) return Promise.reject(closedError());
    const id = this.#serial++;
    const reply = Promise.withResolvers<unknown>();
    this.#link.port.postMessage({ id, call });
    this.#calls.set(id, reply);
    this.#link.port.ref();
    return reply.promise;
  }
}
