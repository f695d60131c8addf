import { type Runtime, RuntimeError } from "@varve/runtime";
import { type Background, codeOf, messageOf, newId } from "@varve/runtime/internal";
import type { Logger } from "pino";
import { absent, put, unchanged, type Write } from "../etcd/etcd.ts";
import { CLEARING, CLUSTER, MEMBERS, NODES, type NodeRecord, OWNED } from "../records.ts";
import { type Bindings, holdingOf } from "./bindings.ts";
import { now, Permit } from "./permit.ts";
import type { Seat } from "./seat.ts";
import { type Timing, timingOf } from "./timing.ts";

const BEATS_PER_LEASE = 5;
const BEAT_MS_MAX = 1000;
/** With less than this share of its permit left, a node asks the repository. */
const WITNESS_SHARE = 0.6;

export interface PresenceParts {
  readonly runtime: Runtime;
  readonly seat: Seat;
  readonly bindings: Bindings;
  readonly background: Background;
  readonly logger: Logger;
  readonly timeoutMs: number;
  describe(): NodeRecord;
  /** What it keeps under its lease. */
  announcements(lease: string): Write[];
  /** Called at each joining, once it can write. */
  onSeated(first: boolean): Promise<void>;
  onPermitEnd(): void;
}

const notYet = (reason: string): RuntimeError => new RuntimeError("CLUSTER_UNAVAILABLE", reason);

/**
 * Keeps a node in its cluster, and says whether it may answer. A node cannot tell etcd's outage from its own isolation,
 * so without etcd it asks the repository, where a fence is written before any of its sandboxes is given away.
 */
export class Presence implements AsyncDisposable {
  readonly #parts: PresenceParts;
  readonly #timing: Timing;
  readonly #permit: Permit;
  /** The one whose sandboxes the records hold. None between a fence and the end of the next joining. */
  #epoch: string | undefined;
  #lease: string | undefined;
  /** The ending of its VMs after a fence. */
  #abandoning: Promise<unknown> | undefined;
  #answering = false;
  #complaint = "";

  constructor(parts: PresenceParts) {
    this.#parts = parts;
    this.#timing = timingOf(parts.timeoutMs);
    this.#permit = new Permit(this.#timing.leaseMs);
    this.#epoch = parts.runtime.cluster.membership?.epoch;
  }

  get mayAnswer(): boolean {
    return this.#permit.leftMs > 0;
  }

  /** Resolves once the node may answer, which a former member may while etcd is down. Fails on a wrong setting. */
  async start(): Promise<void> {
    const { background } = this.#parts;
    const beatMs = Math.min(BEAT_MS_MAX, this.#timing.leaseMs / BEATS_PER_LEASE);
    for (;;) {
      await this.#beat().catch(async (error) => {
        if (!["CLUSTER_UNAVAILABLE", "REPOSITORY_FAILED"].includes(codeOf(error) ?? "")) throw error;
        this.#complain(error);
        await this.#askWitness();
      });
      if (this.mayAnswer) break;
      await background.sleep(beatMs);
    }
    background.every(beatMs, "stay in the cluster", () => this.#beat().catch((error) => this.#complain(error)));
    background.every(beatMs, "look for a fence", () => background.abandonable(this.#askWitness()));
    background.every(beatMs / 4, "watch the permit", () => this.#notePermit());
  }

  /** The node gets no more work at once, and has as long to come back as after a crash. */
  async [Symbol.asyncDispose](): Promise<void> {
    const { seat, timeoutMs } = this.#parts;
    const [lease, epoch, { name }] = [this.#lease, this.#epoch, this.#parts.describe()];
    if (!lease || !seat.connected) return;
    try {
      if (epoch)
        await seat.transact([], [put(MEMBERS, seat.nodeId, { epoch, name, timeoutMs, fenced: false, left: true })]);
      await seat.etcd.revoke(lease);
    } catch {
      // The lease runs out by itself.
    }
  }

  async #beat(): Promise<void> {
    const { seat } = this.#parts;
    const [askedAt, taken] = [now(), seat.taken];
    try {
      // Nobody fences a node whose lease lives.
      if (taken && (await seat.etcd.renew(taken.lease))) this.#permit.extend(askedAt);
      else await this.#join();
      seat.connected = true;
      if (this.#complaint) this.#parts.logger.info("This node is in its cluster.");
      this.#complaint = "";
    } catch (error) {
      seat.connected = seat.etcd.reachable;
      throw error;
    }
  }

  async #join(): Promise<void> {
    const { runtime, seat, bindings, logger, background } = this.#parts;
    const { cluster, volumes } = runtime;
    seat.taken = undefined;
    const clusterId = await this.#identify();
    const first = cluster.membership?.clusterId !== clusterId;
    const askedAt = now();
    const { epoch, taken, continues } = await this.#sitDown(first);
    const wasFenced = !first && !continues;
    if (wasFenced) this.#noteFence();
    using undo = new DisposableStack();
    undo.defer(() => Object.assign(seat, { taken: undefined }));
    bindings.complete = !first;
    Object.assign(seat, { taken, connected: true });
    if (first) await this.#whileRenewing(taken.lease, cluster.offerAll());
    bindings.complete = true;
    const reconcile = async (): Promise<void> => {
      await this.#abandoning?.catch(() => {});
      const { entries } = await seat.etcd.list(OWNED, `${seat.nodeId}/`);
      await cluster.reconcile(new Map(entries.map(({ key, value }) => [key.split("/")[1], holdingOf(value)])));
    };
    // Only a fence lets others take what runs here, so without one the node need not wait.
    if (continues) background.retry("compare this node's sandboxes with the cluster's", reconcile);
    else await this.#whileRenewing(taken.lease, reconcile());
    if (wasFenced) await this.#whileRenewing(taken.lease, volumes.abandon());
    await this.#parts.onSeated(first);
    await cluster.remember({ clusterId, epoch });
    undo.move();
    this.#epoch = epoch;
    this.#permit.extend(askedAt);
    if (wasFenced)
      logger.warn("This node had been given up for dead. It has joined again, without what was taken over.");
  }

  /** Gives the cluster's ID, which the first node makes. */
  async #identify(): Promise<string> {
    const { etcd } = this.#parts.seat;
    const { repository } = this.#parts.runtime.cluster;
    const identity = (await etcd.get(CLUSTER, "identity"))?.value;
    if (identity?.repository === repository.id) return identity.id;
    if (identity) {
      const message = `The cluster in this etcd has another repository than ${repository.description}. Give every node the same --repository, or this cluster its own --etcd-prefix.`;
      throw new RuntimeError("REPOSITORY_MISMATCH", message);
    }
    const fresh = put(CLUSTER, "identity", { id: newId(), repository: repository.id });
    await etcd.transact([absent(CLUSTER, "identity")], [fresh]);
    return this.#identify();
  }

  async #sitDown(first: boolean): Promise<{ epoch: string; taken: NonNullable<Seat["taken"]>; continues: boolean }> {
    const { seat, runtime, timeoutMs } = this.#parts;
    const { etcd, nodeId } = seat;
    const { name, url } = this.#parts.describe();
    const [member, twin] = await Promise.all([etcd.get(MEMBERS, nodeId), etcd.get(NODES, nodeId)]);
    if (twin && twin.value.url !== url) {
      throw notYet(
        `The node at ${twin.value.url} has this node's ID. If it lives, one data directory is a copy: use a new one.`,
      );
    }
    const continues = !first && member?.value.fenced === false && member.value.epoch === this.#epoch;
    if (member?.value.fenced) {
      this.#noteFence();
      // The node that fenced it may have died before it wrote this.
      await runtime.cluster.fence(nodeId, member.value.epoch);
    }
    if (!this.#lease || !(await etcd.renew(this.#lease))) this.#lease = await etcd.grant(this.#timing.leaseMs / 1000);
    const [epoch, lease] = [continues ? member.value.epoch : newId(), this.#lease];
    const revision = await etcd.transact(
      [unchanged(MEMBERS, nodeId, member?.revision ?? 0), absent(CLEARING, nodeId)],
      [put(MEMBERS, nodeId, { epoch, name, timeoutMs, fenced: false }), ...this.#parts.announcements(lease)],
    );
    if (!revision) throw notYet("Another node is taking over this one's sandboxes. It joins again after that.");
    return { epoch, taken: { lease, revision }, continues };
  }

  /** A joining with many sandboxes may take longer than a lease. */
  async #whileRenewing(lease: string, work: Promise<void>): Promise<void> {
    const renew = (): void => void this.#parts.seat.etcd.renew(lease).catch(() => {});
    using _timer = setInterval(renew, this.#timing.leaseMs / BEATS_PER_LEASE);
    await work;
  }

  async #askWitness(): Promise<void> {
    const { cluster } = this.#parts.runtime;
    const [askedAt, epoch] = [now(), this.#epoch];
    if (epoch === undefined || this.#permit.leftMs > WITNESS_SHARE * this.#timing.leaseMs) return;
    const fenced = await cluster.isFenced(epoch).catch(() => undefined);
    if (epoch !== this.#epoch || fenced === undefined) return;
    if (!fenced) return this.#permit.extend(askedAt);
    this.#noteFence();
    this.#abandoning = cluster.abandonRunning();
    await this.#abandoning;
  }

  #noteFence(): void {
    this.#epoch = undefined;
    this.#permit.revoke();
    this.#notePermit();
  }

  #notePermit(): void {
    const answered = this.#answering;
    this.#answering = this.mayAnswer;
    if (!answered || this.#answering) return;
    this.#parts.logger.error("This node stops answering: it is fenced, or reaches neither etcd nor the repository.");
    this.#parts.onPermitEnd();
  }

  /** Once for each reason, however long it lasts. */
  #complain(error: unknown): void {
    const reason = messageOf(error).replace(/\(.*\)/, "");
    if (reason !== this.#complaint && !this.#parts.background.signal.aborted) this.#parts.logger.warn(messageOf(error));
    this.#complaint = reason;
  }
}
