import { hash, randomBytes, timingSafeEqual } from "node:crypto";
import { type Caller, DEFAULT_TEAM } from "./caller.ts";
import type { KeyRecord, KeyStore } from "./store.ts";

const ID_BYTES = 6;
const SUFFIX_CHARACTERS = 4;

const digestOf = (key: string): Buffer => hash("sha256", key, "buffer");
/** Taken from the digest, so that the time of a look-up says nothing of any key. */
const idOf = (digest: Buffer): string => digest.toString("hex", 0, ID_BYTES);

type Holder = Pick<KeyRecord, "team" | "admin" | "name">;

/** By default as a server's own. */
export function recordOfKey(key: string, holder: Holder = { team: DEFAULT_TEAM, admin: true, name: "" }): KeyRecord {
  const digest = digestOf(key);
  const suffix = key.slice(-SUFFIX_CHARACTERS);
  return { id: idOf(digest), digest: digest.toString("hex"), suffix, ...holder, createdAt: Date.now() };
}

/** Makes and recognises keys: the stored ones, and the server's own, which is an admin key. */
export class Keyring {
  readonly store: KeyStore;
  readonly #serverDigest: Buffer | undefined;

  constructor(store: KeyStore, serverKey?: string) {
    this.store = store;
    this.#serverDigest = serverKey === undefined ? undefined : digestOf(serverKey);
  }

  callerOf(key: string): Caller | undefined {
    const digest = digestOf(key);
    if (this.#serverDigest && timingSafeEqual(digest, this.#serverDigest)) return { team: DEFAULT_TEAM, admin: true };
    const record = this.store.find(idOf(digest));
    if (!record || !timingSafeEqual(digest, Buffer.from(record.digest, "hex"))) return undefined;
    return { team: record.team, admin: record.admin };
  }

  /** As `callerOf`, and also knows a key that another server has only just made. */
  async latestCallerOf(key: string): Promise<Caller | undefined> {
    if (!this.callerOf(key)) await this.store.catchUp?.(idOf(digestOf(key)));
    return this.callerOf(key);
  }

  /** Only this result ever holds the key itself. Older SDKs accept no other form. */
  async create(holder: Holder): Promise<{ key: string; record: KeyRecord }> {
    const key = `e2b_${randomBytes(20).toString("hex")}`;
    const record = recordOfKey(key, holder);
    if (this.store.find(record.id)) return this.create(holder);
    await this.store.setKey(record.id, record);
    return { key, record };
  }
}
