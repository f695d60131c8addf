import { type KeyRecord, type KeyStore, keyRecordSchema, quotaSchema } from "@varve/e2b-api/internal";
import type { Quota } from "@varve/runtime";
import { folder } from "../records.ts";
import { absent, type Etcd, etcdUnavailable, put, remove, unchanged } from "./etcd.ts";
import { Mirror } from "./mirror.ts";

/** Bounds what callers with wrong keys can make etcd do. */
const LOOK_UPS_MAX = 32;

const KEYS = folder("keys", keyRecordSchema);
const QUOTAS = folder("quotas", quotaSchema);

/** The cluster's keys and quotas. What it has seen stays in force while etcd is down. */
export class EtcdKeyStore implements KeyStore, AsyncDisposable {
  readonly #etcd: Etcd;
  readonly #keys: Mirror<KeyRecord>;
  readonly #quotas: Mirror<Quota>;
  #lookUps = 0;

  constructor(etcd: Etcd, onQuota?: (team: string) => void) {
    this.#etcd = etcd;
    this.#keys = new Mirror(etcd, KEYS);
    this.#quotas = new Mirror(etcd, QUOTAS, { onChange: onQuota });
  }

  /** Resolves once it has read them all. */
  get ready(): Promise<unknown> {
    return Promise.all([this.#keys.ready, this.#quotas.ready]);
  }

  get listed(): boolean {
    return this.#keys.listed && this.#quotas.listed;
  }

  get keys(): ReadonlyMap<string, KeyRecord> {
    return this.#keys.values;
  }

  get quotas(): ReadonlyMap<string, Quota> {
    return this.#quotas.values;
  }

  async catchUp(id: string): Promise<void> {
    if (!this.#keys.listed) throw etcdUnavailable();
    if (!this.#etcd.reachable || this.#lookUps >= LOOK_UPS_MAX) return;
    this.#lookUps++;
    const entry = await this.#etcd.get(KEYS, id).catch(() => undefined);
    this.#lookUps--;
    if (entry) this.#keys.learn(entry);
  }

  async setKey(id: string, record: KeyRecord | undefined): Promise<void> {
    const revision = await this.#etcd.transact([], [record ? put(KEYS, id, record) : remove(KEYS, id)]);
    if (revision) this.#keys.learn({ key: id, value: record, revision });
  }

  async changeQuota(team: string, change: (before: Quota) => Quota): Promise<void> {
    for (;;) {
      const before = await this.#etcd.get(QUOTAS, team);
      const quota = change(before?.value ?? {});
      const value = Object.values(quota).some((limit) => limit !== undefined) ? quota : undefined;
      const write = value ? put(QUOTAS, team, value) : remove(QUOTAS, team);
      const revision = await this.#etcd.transact([unchanged(QUOTAS, team, before?.revision ?? 0)], [write]);
      if (revision) return this.#quotas.learn({ key: team, value, revision });
    }
  }

  /** Takes in what a server had before it joined. The cluster's own quotas prevail. */
  async adopt({ keys, quotas }: Pick<KeyStore, "keys" | "quotas">): Promise<void> {
    for (const [id, record] of keys) await this.#etcd.transact([absent(KEYS, id)], [put(KEYS, id, record)]);
    for (const [team, quota] of quotas) await this.#etcd.transact([absent(QUOTAS, team)], [put(QUOTAS, team, quota)]);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    for (const mirror of [this.#keys, this.#quotas]) await mirror[Symbol.asyncDispose]();
  }
}
