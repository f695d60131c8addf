import { hash, randomBytes, timingSafeEqual } from "node:crypto";
import { type Caller, DEFAULT_TEAM } from "./caller.ts";
import type { KeyRecord, KeyStore } from "./store.ts";

const ID_BYTES = 6;
const SUFFIX_CHARACTERS = 4;

const digestOf = (key: string): Buffer => hash("sha256", key, "buffer");
/** Taken from the digest, so that the time of a look-up says nothing of any key. */
const idOf = (digest: Buffer): string => digest.toString("hex", 0, ID_BYTES);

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

  /** Only this result ever holds the key itself. Older SDKs accept no other form. */
  async create(holder: Pick<KeyRecord, "team" | "admin" | "name">): Promise<{ key: string; record: KeyRecord }> {
    const key = `e2b_${randomBytes(20).toString("hex")}`;
    const digest = digestOf(key);
    const id = idOf(digest);
    if (this.store.keys.has(id)) return this.create(holder);
    const suffix = key.slice(-SUFFIX_CHARACTERS);
    const record = { id, digest: digest.toString("hex"), suffix, ...holder, createdAt: Date.now() };
    await this.store.setKey(id, record);
    return { key, record };
  }
}
