import { resolve } from "node:path";
import { setTimeout } from "node:timers/promises";
import type { z } from "zod";
import type { Fellows } from "../builds/fellows.ts";
import { RuntimeError } from "../errors.ts";
import { newId } from "../ids.ts";
import { DirectoryStore } from "./directory.ts";
import { decodeDocument, encodeDocument, headerSchema, keys, sweepDocumentSchema } from "./documents.ts";
import type { ObjectStore } from "./objects.ts";
import { checkRepositoryAddress } from "./s3-address.ts";

const SWEEP_POLL_MS = 200;
/** How far the clocks of servers that share a repository may differ. */
export const CLOCK_SKEW_MS = 60_000;

export async function openObjectStore(address: string, serverId = newId()): Promise<ObjectStore> {
  // The SDK takes a third of a second to load.
  if (address.startsWith("s3://")) return new (await import("./s3.ts")).S3Store(address);
  checkRepositoryAddress(address);
  return DirectoryStore.open(resolve(address), serverId);
}

/** One server's view of a repository that others may share. */
export class Repository {
  readonly objects: ObjectStore;
  readonly id: string;
  readonly serverId: string;
  /** The other servers, once this one has joined their cluster. */
  fellows: Fellows | undefined;

  constructor(objects: ObjectStore, id: string, serverId: string) {
    this.objects = objects;
    this.id = id;
    this.serverId = serverId;
  }

  /** Gives the ID of the repository in `objects`, and starts one if there is none. */
  static async identify(objects: ObjectStore): Promise<string> {
    if (!(await objects.has(keys.header))) await objects.putIfAbsent(keys.header, encodeDocument({ id: newId() }));
    const header = (await objects.get(keys.header)) ?? Buffer.alloc(0);
    return decodeDocument(headerSchema, header, `${objects.description}/${keys.header}`).id;
  }

  /** An unmounted share or a wrong bucket looks like a repository from which everything was deleted. */
  async checkIdentity(): Promise<void> {
    if ((await this.read(keys.header, headerSchema))?.id === this.id) return;
    throw new RuntimeError(
      "REPOSITORY_MISMATCH",
      `${this.objects.description} is not the repository that holds this data directory's snapshots. Name that one or a copy of it, or use a new data directory.`,
    );
  }

  async read<T>(key: string, schema: z.ZodType<T>): Promise<T | undefined> {
    const bytes = await this.objects.get(key);
    return bytes && decodeDocument(schema, bytes, `${this.objects.description}/${key}`);
  }

  /**
   * Keeps collectors from deleting these blobs, from when it resolves until their holds are deleted. It does not say
   * that they exist.
   *
   * A collector announces what it will delete and then reads the holds; this writes holds and then reads the
   * announcements. So at least one of the two sees the other.
   */
  async hold(blobs: readonly { digest: string; id: string }[], signal: AbortSignal): Promise<void> {
    const empty = new Uint8Array();
    await Promise.all(blobs.map(({ digest, id }) => this.objects.put(keys.hold(this.serverId, digest, id), empty)));
    const digests = new Set(blobs.map((blob) => blob.digest));
    for (const { key } of await this.objects.list("sweeps/")) {
      for (;;) {
        const sweep = await this.read(key, sweepDocumentSchema);
        if (!sweep?.digests.some((digest) => digests.has(digest)) || Date.now() > sweep.endsAt + CLOCK_SKEW_MS) break;
        await setTimeout(SWEEP_POLL_MS, undefined, { signal });
      }
    }
  }

  /** Takes the sole right to a published pause, until the claim is deleted. Gives false if another server has it. */
  async claim(snapshotId: string): Promise<boolean> {
    const key = keys.claim(snapshotId);
    const own = Buffer.from(this.serverId);
    // It need not survive a power loss, which also ends the VM that it guards.
    if (await this.objects.putIfAbsent(key, own, { durable: false })) return true;
    const holder = await this.objects.get(key);
    if (holder?.length) return holder.equals(own);
    if (holder) await this.objects.delete(key);
    return this.objects.putIfAbsent(key, own, { durable: false });
  }

  /** Gives up a claim, if it is this server's. */
  async unclaim(snapshotId: string): Promise<void> {
    const key = keys.claim(snapshotId);
    if ((await this.objects.get(key))?.toString() === this.serverId) await this.objects.delete(key);
  }
}
