import type { Context } from "../context.ts";
import { condition, isTrue, Problem } from "../control/conditions.ts";
import type { Manager } from "../control/manager.ts";
import type { NamespacedObject } from "../control/objects.ts";
import { CLAIM, SANDBOX } from "../kinds.ts";
import { Captures } from "./captures.ts";
import { type SandboxSnapshot, type SandboxSnapshotClass, SNAPSHOT, SNAPSHOT_CLASS } from "./kinds.ts";
import { classNameOf, surplusOf, termsOf } from "./retention.ts";

const FINALIZER = "varve.dev/snapshot";
const PUBLISH_POLL_MS = 1000;
const LOST_POLL_MS = 60_000;
/** Varve does not say when a snapshot is deleted behind the controller's back. */
const RECHECK_MS = 3_600_000;

const sourceKeyOf = ({ metadata, spec: { sandboxRef } }: SandboxSnapshot): string =>
  `${metadata.namespace}/${sandboxRef.kind}/${sandboxRef.name}`;
const seriesKeyOf = (snapshot: SandboxSnapshot): string => `${sourceKeyOf(snapshot)}/${classNameOf(snapshot)}`;

class Snapshots {
  readonly #context: Context;
  readonly #manager: Manager;
  readonly #series: (key: string) => SandboxSnapshot[];

  constructor(context: Context) {
    this.#context = context;
    this.#manager = context.manager;
    this.#series = context.manager.watch(SNAPSHOT).index(seriesKeyOf);
  }

  async reconcile(given: SandboxSnapshot): Promise<number | undefined> {
    const captures = new Captures(this.#context.varve, given);
    if (given.metadata.deletionTimestamp) {
      if (given.metadata.finalizers?.includes(FINALIZER)) await this.#finalize(given, captures);
      return undefined;
    }
    const snapshot = await this.#manager.setFinalizer(SNAPSHOT, given, FINALIZER, true);
    return this.#keep(snapshot.status?.snapshotID ? snapshot : await this.#capture(snapshot, captures), captures);
  }

  #classOf(snapshot: SandboxSnapshot): SandboxSnapshotClass | undefined {
    return this.#manager.watch(SNAPSHOT_CLASS).get({ name: classNameOf(snapshot) });
  }

  /** A misspelt class must not pass for one with no rules. */
  #checkClass(snapshot: SandboxSnapshot): void {
    const name = snapshot.spec.snapshotClassName;
    if (name === undefined || name === snapshot.status?.snapshotClassName || this.#classOf(snapshot)) return;
    const message = `spec.snapshotClassName: there is no SandboxSnapshotClass "${name}".`;
    throw new Problem("SnapshotClassNotFound", message, { retry: false });
  }

  #sandboxIdOf({ metadata: { namespace }, spec: { sandboxRef } }: SandboxSnapshot): string {
    const { kind, name } = sandboxRef;
    const claim = kind === CLAIM.kind ? this.#manager.watch(CLAIM).get({ namespace, name }) : undefined;
    const sandbox = kind === SANDBOX.kind ? this.#manager.watch(SANDBOX).get({ namespace, name }) : undefined;
    const [source, id] = [claim ?? sandbox, claim?.status?.sandbox?.sandboxID ?? sandbox?.status?.sandboxID];
    if (!source) throw new Problem("SandboxNotFound", `spec.sandboxRef: there is no ${kind} "${name}".`);
    if (id && isTrue(source, "Ready")) return id;
    throw new Problem("SandboxNotReady", `The ${kind} "${name}" is not ready. It is captured once it is.`);
  }

  async #capture(given: SandboxSnapshot, captures: Captures): Promise<SandboxSnapshot> {
    const manager = this.#manager;
    let snapshot = given;
    let [capture] = await captures.of(snapshot.status?.sandboxID);
    if (!capture) {
      if (!snapshot.status?.phase) snapshot = await manager.setStatus(SNAPSHOT, snapshot, { phase: "Pending" });
      this.#checkClass(snapshot);
      const sandboxID = this.#sandboxIdOf(snapshot);
      const begun = { phase: "InProgress", sandboxID, ...termsOf(snapshot, this.#classOf(snapshot)) } as const;
      // A repeat leaves the last failure's condition in view.
      const conditions = snapshot.status?.sandboxID ? [] : [condition("Ready", false, "Capturing")];
      snapshot = await manager.setStatus(SNAPSHOT, snapshot, begun, conditions);
      const taken = await captures.take(sandboxID, snapshot.spec.memory);
      if (!taken)
        throw new Problem("SandboxNotReady", `Sandbox ${sandboxID} does not run. It is captured once it does.`);
      capture = taken;
    }
    return manager.setStatus(SNAPSHOT, snapshot, { snapshotID: capture.snapshotID, creationTime: capture.createdAt });
  }

  async #keep(given: SandboxSnapshot, captures: Captures): Promise<number | undefined> {
    const { snapshotID = "", sandboxID } = given.status ?? {};
    this.#checkClass(given);
    const capture = await captures.get(snapshotID);
    const published = capture?.safety.published ?? false;
    if (published) await captures.deleteAllBut(snapshotID, sandboxID);
    const itsClass = this.#classOf(given);
    const snapshot = await this.#manager.setStatus(
      SNAPSHOT,
      given,
      { ...termsOf(given, itsClass), phase: capture ? "Completed" : "Failed", published },
      [
        capture
          ? condition("Ready", true, "Captured", `It is Varve's snapshot ${snapshotID}.`)
          : condition("Ready", false, "SnapshotLost", `Varve no longer has the snapshot ${snapshotID}.`),
      ],
      capture ? "Normal" : "Warning",
    );

    const { expirationTime } = snapshot.status ?? {};
    const leftMs = expirationTime ? Date.parse(expirationTime) - Date.now() : Number.POSITIVE_INFINITY;
    if (leftMs <= 0) return this.#retire(snapshot, "Expired", `It was to be kept until ${expirationTime}.`);
    const maxCount = itsClass?.spec.maxCount;
    const surplus = maxCount ? surplusOf(this.#series(seriesKeyOf(snapshot)), maxCount) : [];
    if (surplus.some(({ metadata }) => metadata.uid === snapshot.metadata.uid))
      return this.#retire(snapshot, "Superseded", `Its class keeps the newest ${maxCount}.`);
    for (const { metadata } of surplus) this.#manager.enqueue(SNAPSHOT, metadata);
    if (!capture) return Math.min(leftMs, LOST_POLL_MS);
    return Math.min(leftMs, published ? RECHECK_MS : PUBLISH_POLL_MS);
  }

  async #retire(snapshot: SandboxSnapshot, reason: string, message: string): Promise<undefined> {
    await this.#manager.delete(SNAPSHOT, snapshot);
    this.#manager.event(SNAPSHOT, snapshot, "Normal", reason, message);
  }

  async #finalize(snapshot: SandboxSnapshot, captures: Captures): Promise<void> {
    const { snapshotID, sandboxID } = snapshot.status ?? {};
    // A dead leader's capture may still be under way. A sandbox's operations take turns, so one more outwaits it.
    if (sandboxID && !snapshotID) await captures.take(sandboxID, false).catch(() => {});
    const keptId = termsOf(snapshot, this.#classOf(snapshot)).deletionPolicy === "Retain" ? snapshotID : undefined;
    if (snapshotID && !keptId) await captures.delete(snapshotID);
    await captures.deleteAllBut(keptId, sandboxID);
    await this.#manager.setFinalizer(SNAPSHOT, snapshot, FINALIZER, false);
    if (keptId) this.#manager.event(SNAPSHOT, snapshot, "Normal", "Retained", `Varve keeps the snapshot ${keptId}.`);
  }
}

export function reconcileSnapshots(context: Context): void {
  const { manager } = context;
  const snapshots = new Snapshots(context);
  manager.reconcile(SNAPSHOT, (snapshot) => snapshots.reconcile(snapshot));

  const wake = (waiting: readonly SandboxSnapshot[]): void => {
    for (const { metadata } of waiting) manager.enqueue(SNAPSHOT, metadata);
  };
  const ofClass = manager.watch(SNAPSHOT).index(classNameOf);
  manager.watch(SNAPSHOT_CLASS).onChange((after) => wake(after ? ofClass(after.metadata.name) : []));
  const waitingFor = manager.watch(SNAPSHOT).index((one) => (one.status?.snapshotID ? undefined : sourceKeyOf(one)));
  const onSource = (kind: string) => (after: NamespacedObject | undefined) =>
    wake(after ? waitingFor(`${after.metadata.namespace}/${kind}/${after.metadata.name}`) : []);
  manager.watch(SANDBOX).onChange(onSource(SANDBOX.kind));
  manager.watch(CLAIM).onChange(onSource(CLAIM.kind));
}
