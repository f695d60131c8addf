import { RuntimeError } from "../errors.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";

/**
 * The state machine of a sandbox. Its operations take turns in the order of their arrival, and each is judged by the
 * state that it finds on its turn. One that fails leaves the state as it found it.
 *
 *                   create ─▶ running ◀─ resume ─┐
 *   snapshot, fork, timeout ↺ │  │  └── pause ─▶ paused
 *                  VM dies ─▶ lost  └─ kill ─▶ (gone) ◀─ kill ─┘
 */
const ALLOWED_FROM = {
  connect: ["running", "paused"],
  kill: ["running", "paused"],
  retain: ["running", "paused"],
  resume: ["paused"],
  pause: ["running"],
  "pause-disk": ["running"],
  configure: ["running"],
  snapshot: ["running"],
  fork: ["running"],
  timeout: ["running"],
} as const satisfies Record<string, readonly ("running" | "paused")[]>;

export type Operation = keyof typeof ALLOWED_FROM;

/** Whether a sandbox that the node has shelved must be resumed first. */
export function needsMachine(operation: Operation): boolean {
  return !["kill", "resume", "pause", "timeout", "retain"].includes(operation);
}

/** SDKs look for the words "was not found". */
export function sandboxNotFound(id: string, why?: string): RuntimeError {
  const shown = JSON.stringify(id.slice(0, 64));
  return new RuntimeError("SANDBOX_NOT_FOUND", `The sandbox ${shown} was not found. ${why ?? "See 'varve ls'."}`);
}

export function sandboxMoved(id: string, node?: string): RuntimeError {
  const message = `The sandbox ${id} is on another node. Send the request to a gateway.`;
  return Object.assign(new RuntimeError("SANDBOX_MOVED", message), { node });
}

export function sandboxPaused(id: string): RuntimeError {
  return new RuntimeError("SANDBOX_PAUSED", `The sandbox ${id} is paused. Resume it first.`);
}

export function checkAllowed(operation: Operation, id: string, record: SandboxRecord | undefined): SandboxRecord {
  if (!record) throw sandboxNotFound(id);
  const { standing } = record;
  if (standing.state === "lost") throw sandboxNotFound(id, standing.reason);
  const allowed: readonly string[] = ALLOWED_FROM[operation];
  if (allowed.includes(standing.state)) return record;
  if (standing.state === "running") throw new RuntimeError("SANDBOX_RUNNING", `The sandbox ${id} is running already.`);
  throw operation.startsWith("pause")
    ? new RuntimeError("SANDBOX_PAUSED", `The sandbox ${id} is paused already.`)
    : sandboxPaused(id);
}
