import type { Guest } from "@varve/runtime";

/** What the data plane needs to know of a sandbox. */
export interface SandboxAccess {
  readonly id: string;
  readonly state: "running" | "paused";
  /** A sandbox that the node has shelved for its memory is running, as far as its owner knows. */
  readonly pause?: { readonly shelved: boolean };
  /** Guards envd. */
  readonly accessToken?: string;
  /** Guards every other port. */
  readonly trafficToken?: string;
  /** The `Host` that the guest's servers see. `${PORT}` in it stands for the port. */
  readonly maskRequestHost?: string;
  /** Those on which the guest speaks TLS. */
  readonly httpsPorts?: readonly number[];
}

export interface SandboxDirectory {
  find(id: string): SandboxAccess | undefined;
  /** Asked for what `find` lacks. It may take a paused sandbox over, and throws `SANDBOX_NOT_FOUND` or `SANDBOX_MOVED`. */
  get(id: string): Promise<SandboxAccess>;
  /** Newest first. */
  list(query: { readonly state?: SandboxAccess["state"]; readonly limit?: number }): Iterable<SandboxAccess>;
  /** Waits out a transition, and wakes a sandbox that wakes on traffic. Throws `SANDBOX_NOT_FOUND` or `SANDBOX_PAUSED`. */
  enter(id: string, options: { readonly signal?: AbortSignal }): Promise<Guest>;
  use(id: string): Disposable;
  log(id: string, entry: { readonly message: string; readonly fields: Record<string, string> }): void;
}

export interface Logger {
  error(fields: object, message: string): void;
}
