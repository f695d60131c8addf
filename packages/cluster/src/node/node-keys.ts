import { join } from "node:path";
import { isDeepStrictEqual } from "node:util";
import { FileKeyStore, type KeyRecord, type KeyStore } from "@varve/e2b-api/internal";
import type { Quota } from "@varve/runtime";
import type { Background } from "@varve/runtime/internal";
import { EtcdKeyStore } from "../etcd/key-store.ts";
import type { Seat } from "./seat.ts";

const COPY_MS = 1000;

/**
 * The cluster's keys and quotas, with a copy in the data directory. That serves a node that starts while etcd is down, and
 * fills an etcd that has never had them, or has lost them.
 */
export class NodeKeys implements KeyStore, AsyncDisposable {
  readonly #shared: EtcdKeyStore;
  readonly #seat: Seat;
  readonly #path: string;
  #copy: FileKeyStore | undefined;
  /** The seat at which the cluster was known to have all that the copy has. */
  #offeredAt: Seat["taken"];

  constructor(seat: Seat, background: Background, dataDirectory: string, onQuota: (team: string) => void) {
    this.#shared = new EtcdKeyStore(seat.etcd, onQuota);
    this.#seat = seat;
    this.#path = join(dataDirectory, "keys.json");
    background.every(COPY_MS, "copy the cluster's keys", () => this.#save());
  }

  /** Resolves once it has read etcd's. */
  get ready(): Promise<unknown> {
    return this.#shared.ready;
  }

  get keys(): ReadonlyMap<string, KeyRecord> {
    return this.#current.keys;
  }

  get quotas(): ReadonlyMap<string, Quota> {
    return this.#current.quotas;
  }

  async load(): Promise<void> {
    this.#copy = await FileKeyStore.open(this.#path);
  }

  /** At each joining. Only a `first` one brings the copy, which may have keys that were revoked since. */
  async offer(own: KeyRecord, first: boolean): Promise<void> {
    if (first && this.#copy) await this.#shared.adopt(this.#copy);
    await this.#shared.adopt({ keys: new Map([[own.id, own]]), quotas: new Map() });
    this.#offeredAt = this.#seat.taken;
  }

  catchUp(id: string): Promise<void> {
    return this.#shared.catchUp(id);
  }

  setKey(id: string, record: KeyRecord | undefined): Promise<void> {
    return this.#shared.setKey(id, record);
  }

  changeQuota(team: string, change: (before: Quota) => Quota): Promise<void> {
    return this.#shared.changeQuota(team, change);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#shared[Symbol.asyncDispose]();
  }

  get #current(): KeyStore {
    return this.#shared.listed ? this.#shared : (this.#copy ?? this.#shared);
  }

  async #save(): Promise<void> {
    const [seat, shared, copy] = [this.#seat, this.#shared, this.#copy];
    if (!copy || !shared.listed || !seat.connected || !seat.taken || seat.taken !== this.#offeredAt) return;
    if (isDeepStrictEqual([shared.keys, shared.quotas], [copy.keys, copy.quotas])) return;
    const seen = { keys: new Map(shared.keys), quotas: new Map(shared.quotas) };
    // What an etcd shows after it has lost its data must not replace the copy.
    await seat.verify();
    if (seat.taken === this.#offeredAt) await copy.replace(seen);
  }
}
