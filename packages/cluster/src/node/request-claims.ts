import { movedTo, type RequestClaims } from "@varve/e2b-api/internal";
import { z } from "zod";
import { type Etcd, put, remove, unchanged } from "../etcd/etcd.ts";
import { BINDINGS, folder, MEMBERS } from "../records.ts";

const HOUR_SECONDS = 3600;
const RETENTION_MS = 24 * 1000 * HOUR_SECONDS;
/** One lease serves an hour's claims, and the last of them must last a day. */
const LEASE_SECONDS = 25 * HOUR_SECONDS;

/** By `TEAM/KEY`. */
const REQUESTS = folder("requests", z.object({ node: z.string(), at: z.number(), sandbox: z.string().optional() }));

/** The node that first sees an idempotency key answers every repeat, until the sandbox moves or the node is given up. */
export class EtcdRequestClaims implements RequestClaims {
  readonly #etcd: Etcd;
  readonly #node: string;
  /** The revisions of the claims whose creates are under way. */
  readonly #open = new Map<string, { readonly revision: number; readonly lease: string; readonly at: number }>();
  #lease: { readonly id: string; readonly grantedAt: number } | undefined;

  constructor(etcd: Etcd, node: string) {
    this.#etcd = etcd;
    this.#node = node;
  }

  async claim(slot: string): Promise<void> {
    const etcd = this.#etcd;
    const at = Date.now();
    for (let before = 0; ; ) {
      const lease = await this.#currentLease();
      const write = put(REQUESTS, slot, { node: this.#node, at }, lease);
      const revision = await etcd.transact([unchanged(REQUESTS, slot, before)], [write]).catch((error) => {
        // An etcd that was restored from a backup lacks the lease.
        this.#lease = undefined;
        throw error;
      });
      if (revision) return void this.#open.set(slot, { revision, lease, at });
      const entry = await etcd.get(REQUESTS, slot);
      const other = entry && (await this.#otherNodeOf(entry.value));
      if (other !== undefined) throw movedTo(other);
      before = entry?.revision ?? 0;
    }
  }

  complete(slot: string, sandbox: string): Promise<void> {
    return this.#close(slot, sandbox);
  }

  release(slot: string): Promise<void> {
    return this.#close(slot, undefined);
  }

  async #otherNodeOf({ node, at, sandbox }: z.infer<typeof REQUESTS.schema>): Promise<string | undefined> {
    if (Date.now() - at > RETENTION_MS) return undefined;
    const binding = sandbox === undefined ? undefined : (await this.#etcd.get(BINDINGS, sandbox))?.value;
    // Also if that is this node, which has only just taken it, and finds it in its records at the repeat.
    if (binding && binding.state !== "lost") return binding.node;
    return node !== this.#node && (await this.#etcd.get(MEMBERS, node)) ? node : undefined;
  }

  /** If it fails, the claim stays with this node, which knows what became of it. */
  async #close(slot: string, sandbox: string | undefined): Promise<void> {
    const claim = this.#open.get(slot);
    if (!claim) return;
    this.#open.delete(slot);
    const write = sandbox
      ? put(REQUESTS, slot, { node: this.#node, at: claim.at, sandbox }, claim.lease)
      : remove(REQUESTS, slot);
    await this.#etcd.transact([unchanged(REQUESTS, slot, claim.revision)], [write]).catch(() => {});
  }

  async #currentLease(): Promise<string> {
    if (!this.#lease || Date.now() - this.#lease.grantedAt > 1000 * HOUR_SECONDS) {
      this.#lease = { id: await this.#etcd.grant(LEASE_SECONDS), grantedAt: Date.now() };
    }
    return this.#lease.id;
  }
}
