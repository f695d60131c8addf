import { RuntimeError } from "@varve/runtime";
import { type VmmIdentity, whyIncompatible } from "@varve/runtime/internal";
import type { Load, Needs, NodeRecord } from "../records.ts";
import { markOf, marksIn } from "./layer-summary.ts";
import { Pool } from "./pool.ts";

export const STRATEGIES = ["weighted", "round-robin", "random"] as const;
export type Strategy = (typeof STRATEGIES)[number];

const MiB = 2 ** 20;
/** The weighted strategy compares this many random nodes, and some that have each of the rarest layers. */
const SAMPLE = { any: 8, layers: 2, holders: 4 };
/** By then a node's own report shows a start that was sent to it. */
const REPORT_MS = 1500;
/** For a node that reports nothing new, as when it refused. */
const PENDING_MS_MAX = 5000;

// A node's cost is the sum of these. Memory in use adds from 0 to 1.
const COST_OF_A_START = 0.1;
const COST_OF_NO_ROOM = 100;
/** A quarter for 32 MiB, and another for each doubling of a larger read. */
const costOfReading = (bytes: number): number => Math.log2(1 + bytes / (32 * MiB)) / 4;

interface Candidate {
  node: NodeRecord;
  /** The same object on all nodes that are alike. */
  vmm: VmmIdentity;
  load: Load | undefined;
  summary: string;
  marks: Set<number>;
  /** Starts that were sent to it, and that its load may not show yet. Oldest first. */
  readonly pending: { readonly at: number; readonly bytes: number }[];
  pendingBytes: number;
}

export interface PlacerOptions {
  readonly strategy?: Strategy;
  /** For simulations. */
  readonly random?: () => number;
  readonly now?: () => number;
}

/** Chooses nodes. While most of them fit, a choice costs the same among any number. */
export class Placer {
  readonly #options: Required<PlacerOptions>;
  readonly #candidates = new Map<string, Candidate>();
  readonly #open = new Pool<Candidate>();
  readonly #holders = new Map<number, Pool<Candidate>>();
  readonly #vmms = new Map<string, VmmIdentity>();
  #turn = 0;

  constructor({ strategy = "weighted", random = Math.random, now = () => performance.now() }: PlacerOptions = {}) {
    this.#options = { strategy, random, now };
  }

  setNode(node: NodeRecord): void {
    const key = JSON.stringify(node.vmm);
    const vmm = this.#vmms.get(key) ?? node.vmm;
    this.#vmms.set(key, vmm);
    const fresh = { load: undefined, summary: "", marks: new Set<number>(), pending: [], pendingBytes: 0 };
    const candidate = Object.assign(this.#candidates.get(node.id) ?? fresh, { node, vmm });
    this.#candidates.set(node.id, candidate);
    if (node.draining) this.#open.delete(candidate);
    else this.#open.add(candidate);
  }

  setLoad(id: string, load: Load): void {
    const candidate = this.#candidates.get(id);
    if (!candidate) return;
    candidate.load = load;
    this.#forgetStarts(candidate, this.#options.now() - REPORT_MS);
  }

  setLayers(id: string, summary: string): void {
    const candidate = this.#candidates.get(id);
    // Polled nodes repeat it each second. An empty one also clears what placements have added.
    if (!candidate || (summary !== "" && summary === candidate.summary)) return;
    candidate.summary = summary;
    const marks = marksIn(summary);
    for (const mark of candidate.marks) if (!marks.has(mark)) this.#dropMark(candidate, mark);
    for (const mark of marks) this.#addMark(candidate, mark);
  }

  delete(id: string): void {
    this.setLayers(id, "");
    const candidate = this.#candidates.get(id);
    if (candidate) this.#open.delete(candidate);
    this.#candidates.delete(id);
  }

  /** A node that is full is still chosen if all are, since it may have room after a short wait. */
  place(needs: Needs, exclude: readonly string[] = []): NodeRecord {
    const verdicts = new Map<VmmIdentity, string | undefined>();
    const whyNot = ({ vmm, load }: Candidate): string | undefined => {
      if (load && needs.memoryMiB * MiB > load.totalBytes)
        return `it needs ${needs.memoryMiB} MiB, and the node has less`;
      if (needs.vmm && !verdicts.has(vmm)) verdicts.set(vmm, whyIncompatible(needs.vmm, vmm));
      return verdicts.get(vmm);
    };
    const fits = (one: Candidate): boolean => !one.node.draining && !exclude.includes(one.node.id) && !whyNot(one);
    const marks = needs.layers.map(({ digest }) => markOf(digest));
    const chosen = this.#options.strategy === "weighted" ? this.#cheapest(needs, marks, fits) : this.#next(fits);
    if (!chosen) throw this.#noNode(needs, exclude, whyNot);
    const bytes = needs.memoryMiB * MiB;
    this.#forgetStarts(chosen, this.#options.now() - PENDING_MS_MAX);
    chosen.pending.push({ at: this.#options.now(), bytes });
    chosen.pendingBytes += bytes;
    // It is about to read them, so the next start of the same image need not wait for its report.
    if (this.#options.strategy === "weighted") for (const mark of marks) this.#addMark(chosen, mark);
    return chosen.node;
  }

  #next(fits: (candidate: Candidate) => boolean): Candidate | undefined {
    const { members } = this.#open;
    if (this.#options.strategy === "random") {
      return this.#sample(members, 1).find(fits) ?? this.#sample(members.filter(fits), 1)[0];
    }
    for (let tried = 0; tried < members.length; tried++) {
      this.#turn = (this.#turn + 1) % members.length;
      if (fits(members[this.#turn])) return members[this.#turn];
    }
    return undefined;
  }

  #cheapest(needs: Needs, marks: number[], fits: (candidate: Candidate) => boolean): Candidate | undefined {
    const staleAt = this.#options.now() - PENDING_MS_MAX;
    let best: Candidate | undefined;
    let bestCost = Number.POSITIVE_INFINITY;
    const consider = (candidate: Candidate): void => {
      if (!fits(candidate)) return;
      this.#forgetStarts(candidate, staleAt);
      const cold = needs.layers.reduce((sum, { size }, at) => sum + (candidate.marks.has(marks[at]) ? 0 : size), 0);
      const cost = costOfReading(cold) + costOfLoad(candidate, needs.memoryMiB * MiB);
      if (cost < bestCost) [best, bestCost] = [candidate, cost];
    };
    // Whoever has an image's rarest layer most likely has those below it.
    const held = marks
      .flatMap((mark) => this.#holders.get(mark) ?? [])
      .sort((a, b) => a.members.length - b.members.length);
    for (const { members } of held.slice(0, SAMPLE.layers)) this.#sample(members, SAMPLE.holders).forEach(consider);
    this.#sample(this.#open.members, SAMPLE.any).forEach(consider);
    if (bestCost >= COST_OF_NO_ROOM) this.#open.members.forEach(consider);
    return best;
  }

  /** Evenly spaced from a random start, so that none comes twice. */
  #sample(members: readonly Candidate[], count: number): Candidate[] {
    const length = Math.min(count, members.length);
    const start = this.#options.random() * members.length;
    return Array.from(
      { length },
      (_, at) => members[Math.floor(start + (at * members.length) / length) % members.length],
    );
  }

  #forgetStarts(candidate: Candidate, before: number): void {
    const { pending } = candidate;
    while (pending.length > 0 && pending[0].at < before) candidate.pendingBytes -= pending.shift()?.bytes ?? 0;
  }

  #addMark(candidate: Candidate, mark: number): void {
    if (candidate.marks.has(mark)) return;
    candidate.marks.add(mark);
    const holders = this.#holders.get(mark) ?? new Pool<Candidate>();
    this.#holders.set(mark, holders);
    holders.add(candidate);
  }

  #dropMark(candidate: Candidate, mark: number): void {
    candidate.marks.delete(mark);
    const holders = this.#holders.get(mark);
    holders?.delete(candidate);
    if (holders?.members.length === 0) this.#holders.delete(mark);
  }

  #noNode(
    needs: Needs,
    exclude: readonly string[],
    whyNot: (candidate: Candidate) => string | undefined,
  ): RuntimeError {
    const all = [...this.#candidates.values()];
    if (all.length > 0 && all.every(whyNot)) {
      const message = `No node can run this. On ${all[0].node.name}, ${whyNot(all[0])}. Add a node that can${needs.vmm ? ", or start it without its memory" : ""}.`;
      return new RuntimeError("SNAPSHOT_INCOMPATIBLE", message);
    }
    const cause =
      all.length === 0
        ? "The cluster has no node."
        : `No ${exclude.length > 0 ? "other " : ""}node that can run this takes work now.`;
    return new RuntimeError("NODE_FULL", `${cause} See 'varve node ls', and add or undrain a node.`);
  }
}

function costOfLoad({ load, pending, pendingBytes }: Candidate, bytes: number): number {
  const starts = COST_OF_A_START * (pending.length + (load?.starting ?? 0));
  if (!load) return 1 + starts;
  const committed = (load.committedBytes + pendingBytes + bytes) / load.commitLimitBytes;
  const used = Math.max(committed, 1 - load.availableBytes / load.totalBytes);
  // The commitment also breaks the tie between nodes whose sandboxes have touched little yet.
  return starts + (used > 0.95 ? COST_OF_NO_ROOM : 0) + (used + committed) / 2;
}
