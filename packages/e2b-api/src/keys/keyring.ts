import { hash, randomBytes, timingSafeEqual } from "node:crypto";
import { type Caller, DEFAULT_TEAM } from "./caller.ts";
import type { KeyRecord, KeyStore } from "./store.ts";

const ID_BYTES = 6;
const SUFFIX_CHARACTERS = 4;

const digestOf = (key: string): Buffer => hash("sha256", key, "buffer");
/** Taken from the digest, so that the time of a look-up says nothing of any key. */
const idOf = (digest: Buffer): string => digest.toString("hex", 0, ID_BYTES);

type Holder = Pick<KeyRecord, "team" | "admin" | "name">;

function recordOfKey(key: string, holder: Holder): KeyRecord {
  const digest = digestOf(key);
  const suffix = key.slice(-SUFFIX_CHARACTERS);
  return { id: idOf(digest), digest: digest.toString("hex"), suffix, ...holder, createdAt: Date.now() };
}

export const recordOfServerKey = (key: string, name: string): KeyRecord =>
  recordOfKey(key, { team: DEFAULT_TEAM, admin: true, name });

/** Makes and recognises keys: the stored ones, and the server's own, which is an admin key. */
export class Keyring {
  readonly store: KeyStore;
  readonly #serverDigest: Buffer;

  constructor(store: KeyStore, serverKey: string) {
    this.store = store;
    this.#serverDigest = digestOf(serverKey);
  }

  callerOf(key: string): Caller | undefined {
    const digest = digestOf(key);
    if (timingSafeEqual(digest, this.#serverDigest)) return { team: DEFAULT_TEAM, admin: true };
    const record = this.store.keys.get(idOf(digest));
    if (!record || !timingSafeEqual(digest, Buffer.from(record.digest, "hex"))) return undefined;
    return { team: record.team, admin: record.admin };
  }

  /** As `callerOf`, and also knows a key that another server has only just made. */
  async latestCallerOf(key: string): Promise<Caller | undefined> {
    const known = this.callerOf(key);
    if (known) return known;
    await this.store.catchUp?.(idOf(digestOf(key)));
    return this.callerOf(key);
  }

  /** Only this result ever holds the key itself. Older SDKs accept no other form. */
  async create(holder: Holder): Promise<{ key: string; record: KeyRecord }> {
    const key = `e2b_${randomBytes(20).toString("hex")}`;
    const record = recordOfKey(key, holder);
    if (this.store.keys.has(record.id)) return this.create(holder);
    await this.store.setKey(record.id, record);
    return { key, record };
  }
}
