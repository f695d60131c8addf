// Which node has a sandbox.
import { hash } from "node:crypto";
import { HttpError } from "@varve/e2b-api/internal";
import { codeOf } from "@varve/runtime/internal";
import { LRUCache } from "lru-cache";
import type { Binding } from "../records.ts";
import type { Scheduler } from "../scheduler/scheduler.ts";
import type { Choose } from "./deliver.ts";
import type { Fleet } from "./fleet.ts";
import { needsOfBoot, type Placement } from "./placement.ts";
import type { Upstream } from "./upstream.ts";

const ROUTES_MAX = 200_000;
const SIGNED_URLS = { max: 10_000, ttl: 600_000 };
const SEARCHES_MAX = 32;
const SEARCH_MS = 5000;
const SANDBOX_ID = /^[a-z0-9]{1,64}$/;

export interface Purpose {
  /** The request may resume the sandbox, which a node that refused it cannot. */
  readonly wakes?: boolean;
  /** It is meant to, so a paused sandbox is placed anew. */
  readonly resumes?: boolean;
  /** The request cannot be repeated, so the route should be right. */
  readonly fresh?: boolean;
}

export class Owners {
  readonly #scheduler: Scheduler;
  readonly #fleet: Fleet;
  readonly #placement: Placement;
  /** A wrong entry costs one 421, so none expires, and they serve while the scheduler is down. */
  readonly #routes = new LRUCache<string, string>({ max: ROUTES_MAX });
  readonly #signers = new LRUCache<string, string>(SIGNED_URLS);
  #searches = 0;

  constructor(scheduler: Scheduler, fleet: Fleet, placement: Placement) {
    this.#scheduler = scheduler;
    this.#fleet = fleet;
    this.#placement = placement;
  }

  remember(id: string, node: Upstream): void {
    if (this.#routes.get(id) !== node.id && SANDBOX_ID.test(id)) this.#routes.set(id, node.id);
  }

  chooserFor(id: string, purpose: Purpose): Choose {
    return (failed, isRepeat) => {
      const known = this.#fleet.get(this.#routes.get(id) ?? "");
      const needsLookUp = isRepeat || purpose.resumes || purpose.fresh;
      return known && !needsLookUp && this.#fleet.isSound(known.id) ? known : this.#lookUp(id, purpose, failed, known);
    };
  }

  /** A signed URL names no sandbox, and only the node that has its token can tell. */
  async signerOf(method: string, url: string): Promise<string | undefined> {
    const fleet = this.#fleet;
    const key = hash("sha256", `${method} ${url}`);
    const known = this.#signers.get(key);
    if (known) return known;
    if (this.#searches >= SEARCHES_MAX)
      throw new HttpError(503, "Too many signed URLs are being looked up.", "NODE_UNREACHABLE");
    this.#searches++;
    const found = Promise.withResolvers<string>();
    const search = fleet.onEach(async (node) => {
      const answer = await fleet.call(node, "signer", { method, url }, SEARCH_MS);
      if (answer.sandbox !== undefined) found.resolve(answer.sandbox);
      return answer;
    });
    const outcome = await Promise.race([found.promise, search.finally(() => this.#searches--)]);
    if (typeof outcome === "string") {
      this.#signers.set(key, outcome);
      return outcome;
    }
    if (outcome.every(({ value }) => value)) return undefined;
    throw new HttpError(503, "The URL may be for a sandbox of a node that does not answer.", "NODE_UNREACHABLE");
  }

  async #lookUp(id: string, purpose: Purpose, failed: ReadonlySet<string>, known?: Upstream): Promise<Upstream> {
    const fleet = this.#fleet;
    // Nodes know the owner too.
    const byNodes = (): Promise<Upstream> | Upstream => (known && !failed.has(known.id) ? known : fleet.any(failed));
    if (!fleet.isListed || !SANDBOX_ID.test(id)) return byNodes();
    let binding: Binding | undefined;
    try {
      binding = await this.#scheduler.lookUp(id);
    } catch {
      return byNodes();
    }
    if (binding) this.#routes.set(id, binding.node);
    // The look-up may lag, and nodes have the words for a sandbox that is gone.
    if (!binding || binding.state === "lost") return fleet.any(failed);
    const isFree = binding.state === "paused" && binding.pause !== undefined;
    if (isFree && (purpose.resumes || (purpose.wakes && (failed.size > 0 || !fleet.isSound(binding.node))))) {
      return this.#place(id, binding, failed);
    }
    if (isFree && (failed.has(binding.node) || !fleet.isSound(binding.node))) return fleet.any(failed);
    const owner = await fleet.find(binding.node);
    if (owner && !failed.has(owner.id)) return owner;
    const message = `The node ${owner?.name ?? binding.node}, which has the sandbox, does not answer. Try again shortly.`;
    throw new HttpError(503, message, "NODE_UNREACHABLE");
  }

  async #place(sandbox: string, { node }: Binding, failed: ReadonlySet<string>): Promise<Upstream> {
    const fleet = this.#fleet;
    const owner = fleet.isSound(node) && !failed.has(node) ? fleet.get(node) : undefined;
    const needs = await (owner
      ? fleet.call(owner, "needs", { sandbox }, SEARCH_MS)
      : fleet.callAny("needs", { sandbox })
    ).catch(() => needsOfBoot());
    return await this.#placement.place(needs, failed).catch((error) => {
      // It may run by now, or be resumed from its disk alone. A node can tell.
      if (owner) return owner;
      if (codeOf(error) !== "SNAPSHOT_INCOMPATIBLE") throw error;
      return this.#placement.place(needsOfBoot(needs.memoryMiB), failed);
    });
  }
}
