import { RuntimeError } from "@varve/runtime";
import { messageOf } from "@varve/runtime/internal";
import {
  Etcd3,
  EtcdLeaseInvalidError,
  type ICompare,
  type IKeyValue,
  type IRequestOp,
  type IWatchResponse,
} from "etcd3";
import { FORMAT_VERSION, type Folder } from "../records.ts";
import { CALL_MS, clientOptions, type EtcdSettings } from "./settings.ts";

const PAGE = 5000;

export interface Entry<T> {
  readonly key: string;
  readonly value: T;
  /** Of its last change. */
  readonly revision: number;
}

/** A deletion, or a value that this release cannot read, has no `value`. */
export type Change<T> = Omit<Entry<T>, "value"> & { readonly value?: T };

export type Condition = (path: (name: string) => Buffer) => ICompare;
export type Write = (path: (name: string) => Buffer) => IRequestOp;

/** The key after all that begin with `start`. */
const endOf = (start: Buffer): Buffer => Buffer.concat([start, Buffer.of(0xff)]);

/** The key last changed at `revision`, or with 0 is absent. */
export const unchanged =
  (folder: Folder<unknown>, key: string, revision: number): Condition =>
  (path) => ({ key: path(folder.prefix + key), target: "Mod", result: "Equal", mod_revision: revision });

export const absent = (folder: Folder<unknown>, key: string): Condition => unchanged(folder, key, 0);

/** No key that begins with `start` was written after `revision`. Deletions do not count. */
export const noneWrittenSince =
  (folder: Folder<unknown>, start: string, revision: number): Condition =>
  (path) => {
    const key = path(folder.prefix + start);
    return { key, range_end: endOf(key), target: "Mod", result: "Less", mod_revision: revision + 1 };
  };

export function put<T extends object>(folder: Folder<T>, key: string, value: T, lease?: string): Write {
  const bytes = Buffer.from(JSON.stringify({ v: FORMAT_VERSION, ...value }));
  return (path) => ({ request_put: { key: path(folder.prefix + key), value: bytes, lease } });
}

export const remove =
  (folder: Folder<unknown>, key: string): Write =>
  (path) => ({ request_delete_range: { key: path(folder.prefix + key) } });

function decode<T>({ schema }: Folder<T>, bytes: Buffer): T | undefined {
  try {
    const json = JSON.parse(bytes.toString());
    return json.v === FORMAT_VERSION ? schema.parse(json) : undefined;
  } catch {
    return undefined;
  }
}

/**
 * One cluster's records in etcd. Reads are linearizable. A call that fails does so with `CLUSTER_UNAVAILABLE`, and its
 * write may still take effect, now or a little later.
 */
export class Etcd implements Disposable {
  /** Whether the latest call was answered. */
  reachable = true;
  readonly #client: Etcd3;
  readonly #prefix: string;
  readonly #path = (name: string): Buffer => Buffer.from(this.#prefix + name);

  constructor(settings: EtcdSettings) {
    this.#client = new Etcd3(clientOptions(settings));
    this.#prefix = `${(settings.prefix ?? "/varve").replace(/\/+$/, "")}/`;
  }

  async get<T>(folder: Folder<T>, key: string): Promise<Entry<T> | undefined> {
    const { kvs } = await this.#call(this.#client.kv.range({ key: this.#path(folder.prefix + key) }));
    if (kvs.length === 0) return undefined;
    const { value, revision } = this.#changeOf(folder, kvs[0]);
    if (value !== undefined) return { key, value, revision };
    const place = this.#prefix + folder.prefix + key;
    throw new RuntimeError("UNKNOWN_FORMAT", `etcd's key ${place} is damaged, or from a later release. Upgrade Varve.`);
  }

  /** The readable keys that begin with `start`, all as they were at `revision`. */
  async list<T>(folder: Folder<T>, start = ""): Promise<{ entries: Entry<T>[]; revision: number }> {
    const entries: Entry<T>[] = [];
    let key = this.#path(folder.prefix + start);
    const range_end = endOf(key);
    for (let revision = 0; ; ) {
      const page = await this.#call(this.#client.kv.range({ key, range_end, limit: PAGE, revision }));
      revision ||= Number(page.header.revision);
      for (const pair of page.kvs) {
        const { value, ...rest } = this.#changeOf(folder, pair);
        if (value !== undefined) entries.push({ ...rest, value });
      }
      if (!page.more) return { entries, revision };
      key = Buffer.concat([page.kvs[page.kvs.length - 1].key, Buffer.of(0)]);
    }
  }

  /** Makes all the writes, up to 128, and gives their revision. If a condition fails it makes none, and gives `undefined`. */
  async transact(conditions: readonly Condition[], writes: readonly Write[]): Promise<number | undefined> {
    const [compare, success] = [conditions.map((one) => one(this.#path)), writes.map((one) => one(this.#path))];
    const { succeeded, header } = await this.#call(this.#client.kv.txn({ compare, success }));
    return succeeded ? Number(header.revision) : undefined;
  }

  /** Gives a new lease's ID. */
  async grant(seconds: number): Promise<string> {
    return (await this.#call(this.#client.leaseClient.leaseGrant({ TTL: seconds }))).ID;
  }

  /** Starts a lease's time again. Gives false if it has ended. */
  async renew(lease: string): Promise<boolean> {
    const exchange = async (): Promise<boolean> => {
      const stream = await this.#client.leaseClient.leaseKeepAlive({ deadline: Date.now() + CALL_MS });
      const { promise, resolve, reject } = Promise.withResolvers<boolean>();
      stream.on("data", ({ TTL }) => resolve(Number(TTL) > 0)).on("error", reject);
      stream.on("end", () => reject(new Error("The stream ended.")));
      stream.write({ ID: lease });
      return await promise.finally(() => stream.end());
    };
    return await this.#call(exchange());
  }

  async revoke(lease: string): Promise<void> {
    await this.#call(
      this.#client.leaseClient.leaseRevoke({ ID: lease }).catch((error) => {
        if (!(error instanceof EtcdLeaseInvalidError)) throw error;
      }),
    );
  }

  /**
   * Reports each change after `revision`, until `signal` aborts. Gives "gap" if etcd cannot say what came after it, as
   * after a compaction or a restore from a backup.
   */
  async watch<T>(
    folder: Folder<T>,
    { start, revision, signal }: { readonly start: string; readonly revision: number; readonly signal: AbortSignal },
    onChanges: (changes: Change<T>[]) => void,
  ): Promise<"gap" | "aborted"> {
    const stream = await this.#client.watchClient.watch();
    const { promise, resolve, reject } = Promise.withResolvers<"gap" | "aborted">();
    const abort = (): void => resolve("aborted");
    stream.on("error", reject).on("end", () => reject(new Error("The watch ended.")));
    stream.on("data", ({ canceled, created, header, events }: IWatchResponse) => {
      this.reachable = true;
      if (canceled || (created && Number(header.revision) < revision)) resolve("gap");
      else onChanges(events.map(({ kv }) => this.#changeOf(folder, kv)));
    });
    const key = this.#path(folder.prefix + start);
    stream.write({ create_request: { key, range_end: endOf(key), start_revision: revision + 1 } });
    if (signal.aborted) abort();
    signal.addEventListener("abort", abort);
    try {
      return await promise;
    } catch (cause) {
      this.reachable = false;
      throw etcdUnavailable(cause);
    } finally {
      signal.removeEventListener("abort", abort);
      // Ended first, or the client would take the cancellation for a fault, and drop the connection.
      stream.end();
      stream.cancel();
    }
  }

  [Symbol.dispose](): void {
    this.#client.close();
  }

  #changeOf<T>(folder: Folder<T>, { key, value, mod_revision }: IKeyValue): Change<T> {
    const name = key.toString().slice(this.#prefix.length + folder.prefix.length);
    return { key: name, value: value.length > 0 ? decode(folder, value) : undefined, revision: Number(mod_revision) };
  }

  async #call<T>(call: Promise<T>): Promise<T> {
    try {
      const result = await call;
      this.reachable = true;
      return result;
    } catch (cause) {
      this.reachable = false;
      throw etcdUnavailable(cause);
    }
  }
}

export function etcdUnavailable(cause?: unknown): RuntimeError {
  const detail = cause === undefined ? "" : ` (${messageOf(cause).split("\n")[0].slice(0, 200).replace(/\.$/, "")})`;
  const message = `etcd cannot be reached${detail}. Running sandboxes go on, but nothing can change until it is back. Try again then.`;
  return new RuntimeError("CLUSTER_UNAVAILABLE", message, { cause });
}
