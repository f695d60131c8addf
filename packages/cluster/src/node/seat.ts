import { RuntimeError } from "@varve/runtime";
import { type Condition, type Etcd, etcdUnavailable, unchanged, type Write } from "../etcd/etcd.ts";
import { MEMBERS } from "../records.ts";

interface Taken {
  readonly lease: string;
  /** Of its key among the members. */
  readonly revision: number;
}

/** A node's right to write to etcd, which ends the moment that another node fences it. */
export class Seat {
  readonly etcd: Etcd;
  readonly nodeId: string;
  taken: Taken | undefined;
  /** False while its lease cannot be renewed. */
  connected = false;

  constructor(etcd: Etcd, nodeId: string) {
    this.etcd = etcd;
    this.nodeId = nodeId;
  }

  /** Fails at once, where a call to etcd would take its time to. */
  check(): Taken {
    if (this.taken && this.connected) return this.taken;
    if (!this.connected) throw etcdUnavailable();
    throw new RuntimeError("CLUSTER_UNAVAILABLE", "This node is joining its cluster again. Try again shortly.");
  }

  /** Gives false if one of `conditions` failed, and fails if the seat is gone. */
  async transact(conditions: readonly Condition[], writes: readonly Write[]): Promise<boolean> {
    const own = unchanged(MEMBERS, this.nodeId, this.check().revision);
    if (await this.etcd.transact([own, ...conditions], writes)) return true;
    await this.verify();
    return false;
  }

  /** Fails if the node is fenced, or etcd has lost its records. */
  async verify(): Promise<void> {
    const taken = this.check();
    const member = await this.etcd.get(MEMBERS, this.nodeId);
    if (this.taken === taken && member?.revision !== taken.revision) this.taken = undefined;
    this.check();
  }
}
