import type { Guest } from "@varve/runtime";

/** What the data plane needs to know of a sandbox. */
export interface SandboxAccess {
  readonly id: string;
  readonly state: "running" | "paused";
  /** Guards envd. */
  readonly accessToken?: string;
  /** Guards every other port. */
  readonly trafficToken?: string;
}

export interface SandboxDirectory {
  find(id: string): SandboxAccess | undefined;
  /** Newest first. */
  list(query: { readonly state?: SandboxAccess["state"]; readonly limit?: number }): Iterable<SandboxAccess>;
  /** Waits out a transition, and wakes a sandbox that wakes on traffic. Throws `SANDBOX_NOT_FOUND` or `SANDBOX_PAUSED`. */
  enter(id: string, options: { readonly signal?: AbortSignal }): Promise<Guest>;
}

export interface Logger {
  error(fields: object, message: string): void;
}
