import { once } from "node:events";
import { isDeepStrictEqual } from "node:util";
import type { Logger } from "pino";
import type { Metrics } from "../metrics.ts";
import { VarveError } from "../varve/client.ts";
import { condition, conditionOf, mergeConditions, Problem, timestamp } from "./conditions.ts";
import { Informer } from "./informer.ts";
import { isKubeStatus, type KubeClient } from "./kube-client.ts";
import { type Address, type Condition, type Kind, type KubeObject, keyOf, pathOf } from "./objects.ts";
import { WorkQueue } from "./work-queue.ts";

const EVENT: Kind = { apiVersion: "v1", kind: "Event", plural: "events" };
const EVENTS_UNDER_WAY_MAX = 100;
/** Lets the write that caused a change be followed by its next one first, and gathers bursts. */
export const SETTLE_MS = 50;

/** Gives the time after which it wants the object again, if any. What it throws becomes the Ready condition. */
export type Reconciler<Item> = (item: Item) => Promise<number | undefined>;

function problemOf(error: unknown): Problem {
  if (error instanceof Problem) return error;
  const { message } = error as Error;
  const isQuota =
    (error instanceof VarveError && error.status === 429) ||
    (isKubeStatus(error, 403) && message.includes("exceeded quota"));
  return new Problem(isQuota ? "QuotaExceeded" : "ReconcilerError", message);
}

/** What a user can change: all but the status. */
const intentOf = ({ metadata }: KubeObject): object => ({ ...metadata, resourceVersion: undefined });

/** Runs a reconciler for each kind, and is their way to write. Every write is seen in the informers at once. */
export class Manager {
  readonly kube: KubeClient;
  readonly log: Logger;
  readonly #metrics: Metrics;
  readonly #informers = new Map<string, Informer<KubeObject>>();
  readonly #queues = new Map<string, WorkQueue>();
  #eventsUnderWay = 0;
  #signal: AbortSignal | undefined;

  constructor(kube: KubeClient, log: Logger, metrics: Metrics) {
    this.kube = kube;
    this.log = log;
    this.#metrics = metrics;
  }

  /** The kind's one informer. Ask for it before `start`. */
  watch<Item extends KubeObject>(kind: Kind<Item>): Informer<Item> {
    if (!this.#informers.has(kind.kind)) this.#informers.set(kind.kind, new Informer<KubeObject>(this.kube, kind));
    return this.#informers.get(kind.kind) as unknown as Informer<Item>;
  }

  /** `reconciler` gets each object when it is first seen, and when anything but its status changes. */
  reconcile<Item extends KubeObject>(kind: Kind<Item>, reconciler: Reconciler<Item>): void {
    const informer = this.watch(kind);
    const queue = new WorkQueue(async (key) => {
      const [namespace, name] = key.split("/");
      const item = informer.get({ namespace, name });
      return item && this.#attempt(kind, item, reconciler);
    });
    this.#queues.set(kind.kind, queue);
    this.#metrics.watchQueue(kind.kind, () => queue.depth);
    informer.onChange((after, before) => {
      if (after && before && isDeepStrictEqual(intentOf(after), intentOf(before))) return;
      const { metadata } = (after ?? before) as Item;
      queue.add(keyOf(metadata), before && before.metadata.generation === after?.metadata.generation ? SETTLE_MS : 0);
    });
  }

  enqueue(kind: Kind, address: Address, delayMs = 0): void {
    this.#queues.get(kind.kind)?.add(keyOf(address), delayMs);
  }

  /** Resolves once the reconcilers run, which none does before every kind is listed. */
  async start(signal: AbortSignal): Promise<void> {
    this.#signal = signal;
    signal.throwIfAborted();
    const informers = [...this.#informers.values()];
    for (const informer of informers) void informer.run(signal, this.log);
    await Promise.race([Promise.all(informers.map(({ listed }) => listed)), once(signal, "abort")]);
    signal.throwIfAborted();
    for (const queue of this.#queues.values()) queue.start(signal);
  }

  /** The newest known state of the same object. */
  latest<Item extends KubeObject>(kind: Kind<Item>, item: Item): Item {
    const known = this.watch(kind).get(item.metadata);
    return known?.metadata.uid === item.metadata.uid ? known : item;
  }

  async create<Item extends KubeObject>(kind: Kind<Item>, namespace: string, fields: object): Promise<Item> {
    const body = { apiVersion: kind.apiVersion, kind: kind.kind, ...fields };
    return this.watch(kind).absorb(await this.kube.request("POST", pathOf(kind, { namespace }), body));
  }

  /** A merge patch, which fails with 409 if the object has changed since `item`. */
  async patch<Item extends KubeObject>(
    kind: Kind<Item>,
    item: Item,
    changes: { metadata?: object; spec?: object },
  ): Promise<Item> {
    const body = { ...changes, metadata: { ...changes.metadata, resourceVersion: item.metadata.resourceVersion } };
    const path = pathOf(kind, item.metadata);
    return this.watch(kind).absorb(await this.kube.request("PATCH", path, body, "application/merge-patch+json"));
  }

  /** Fails with 409 if the object has changed since `item`. */
  async delete<Item extends KubeObject>(kind: Kind<Item>, item: Item, propagationPolicy = "Background"): Promise<void> {
    const { uid, resourceVersion, deletionTimestamp } = item.metadata;
    if (deletionTimestamp) return;
    const options = { preconditions: { uid, resourceVersion }, propagationPolicy };
    const left = await this.kube.request<Item>("DELETE", pathOf(kind, item.metadata), options).catch((error) => {
      if (!isKubeStatus(error, 404)) throw error;
    });
    if (left?.metadata.deletionTimestamp) this.watch(kind).absorb(left);
    else this.watch(kind).forget(item);
  }

  async setFinalizer<Item extends KubeObject>(kind: Kind<Item>, item: Item, name: string, on: boolean): Promise<Item> {
    const current = this.latest(kind, item);
    const { finalizers = [] } = current.metadata;
    if (finalizers.includes(name) === on) return current;
    const wanted = on ? [...finalizers, name] : finalizers.filter((other) => other !== name);
    return this.patch(kind, current, { metadata: { finalizers: wanted } });
  }

  /**
   * Sets the given fields and conditions, and keeps the others; `undefined` removes a field. It writes only if that
   * changes something, and reports a new reason of the Ready condition as an event.
   */
  async setStatus<Item extends KubeObject>(
    kind: Kind<Item>,
    item: Item,
    fields: Partial<NonNullable<Item["status"]>>,
    conditions: readonly Condition[] = [],
    eventType: "Normal" | "Warning" = "Normal",
  ): Promise<Item> {
    const current = this.latest(kind, item);
    const { resourceVersion } = current.metadata;
    // The conditions speak of the spec that the reconciler was given, though there may be a newer one.
    const merged = mergeConditions({ ...current, metadata: item.metadata }, conditions);
    const value = JSON.parse(JSON.stringify({ ...current.status, ...fields, conditions: merged }));
    if (isDeepStrictEqual(value, current.status)) return current;
    const steps = [
      { op: "replace", path: "/metadata/resourceVersion", value: resourceVersion },
      { op: "add", path: "/status", value },
    ];
    const path = `${pathOf(kind, item.metadata)}/status`;
    const written = this.watch(kind).absorb(
      await this.kube.request("PATCH", path, steps, "application/json-patch+json"),
    );
    const [was, is] = [conditionOf(current, "Ready"), conditionOf(written, "Ready")];
    if (is && is.reason !== was?.reason) this.event(kind, written, eventType, is.reason, is.message);
    return written;
  }

  /** Nothing waits for an event, and one that cannot be written is dropped. */
  event(
    { apiVersion, kind }: Kind,
    item: KubeObject,
    type: "Normal" | "Warning",
    reason: string,
    message: string,
  ): void {
    const { name, namespace, uid } = item.metadata;
    this.log[type === "Warning" ? "warn" : "debug"]({ kind, namespace, name, reason }, message);
    if (this.#eventsUnderWay >= EVENTS_UNDER_WAY_MAX) return;
    const event = {
      metadata: { generateName: `${name.slice(0, 50).replace(/[.-]+$/, "")}-` },
      involvedObject: { apiVersion, kind, name, namespace, uid },
      type,
      reason,
      message,
      count: 1,
      firstTimestamp: timestamp(),
      lastTimestamp: timestamp(),
      source: { component: "varve-controller" },
    };
    this.#eventsUnderWay++;
    const write = (): void =>
      void this.kube
        .request("POST", pathOf(EVENT, { namespace: namespace ?? "default" }), event)
        .catch((error: Error) => this.log.debug(`An event was dropped: ${error.message}`))
        .finally(() => this.#eventsUnderWay--);
    setTimeout(write, SETTLE_MS).unref();
  }

  async #attempt<Item extends KubeObject>(
    kind: Kind<Item>,
    item: Item,
    reconciler: Reconciler<Item>,
  ): Promise<number | undefined> {
    const done = this.#metrics.timeReconcile(kind.kind);
    try {
      const delayMs = await reconciler(item);
      done("done");
      return delayMs;
    } catch (error) {
      // Someone else wrote first. The watch is about to say what.
      const isConflict = isKubeStatus(error, 409);
      done(isConflict ? "conflict" : "failed");
      if (isConflict || this.#signal?.aborted) throw error;
      if (!(error instanceof Error && "code" in error)) this.log.error(error, `Reconciling a ${kind.kind} failed`);
      const { reason, message, retry } = problemOf(error);
      await this.setStatus(kind, item, {}, [condition("Ready", false, reason, message)], "Warning");
      if (retry) throw error;
      return undefined;
    }
  }
}
