import type { Condition, KubeObject } from "./objects.ts";

const MESSAGE_LENGTH_MAX = 1024;

/** Why an object is not ready. A reconciler throws it, and it becomes the Ready condition and a warning event. */
export class Problem extends Error {
  readonly code = "KUBE_PROBLEM";
  readonly reason: string;
  /** False where only an edit can help, since that brings the object back anyway. */
  readonly retry: boolean;

  constructor(reason: string, message: string, { retry = true }: { retry?: boolean } = {}) {
    super(message);
    this.reason = reason;
    this.retry = retry;
  }
}

export function condition(type: string, holds: boolean, reason: string, message = ""): Condition {
  return { type, status: holds ? "True" : "False", reason, message };
}

export const conditionOf = (object: KubeObject, type: string): Condition | undefined =>
  object.status?.conditions?.find((one) => one.type === type);

export const isTrue = (object: KubeObject, type: string): boolean => conditionOf(object, type)?.status === "True";

/** To the second, as the API's own times are. */
export const timestamp = (time = Date.now()): string => new Date(time).toISOString().replace(/\.\d+Z$/, "Z");

/** The object's conditions after `changes`. Each keeps its time for as long as its status stays. */
export function mergeConditions(object: KubeObject, changes: readonly Condition[]): Condition[] {
  const merged = new Map(object.status?.conditions?.map((one) => [one.type, one]));
  for (const { type, status, reason, message, lastTransitionTime = timestamp() } of changes) {
    const earlier = merged.get(type);
    merged.set(type, {
      type,
      status,
      reason,
      message: message.slice(0, MESSAGE_LENGTH_MAX).toWellFormed(),
      lastTransitionTime: earlier?.status === status ? earlier.lastTransitionTime : lastTransitionTime,
      observedGeneration: object.metadata.generation,
    });
  }
  return [...merged.values()];
}
