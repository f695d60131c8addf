import type { Guest } from "@varve/runtime";

/** What the data plane needs to know of a sandbox. */
export interface SandboxAccess {
  readonly id: string;
  readonly state: "running" | "paused";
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
  /** Newest first. */
  list(query: { readonly state?: SandboxAccess["state"]; readonly limit?: number }): Iterable<SandboxAccess>;
  /** Waits out a transition, and wakes a sandbox that wakes on traffic. Throws `SANDBOX_NOT_FOUND` or `SANDBOX_PAUSED`. */
  enter(id: string, options: { readonly signal?: AbortSignal }): Promise<Guest>;
}

/** Spares each request a read of the records: nothing in `SandboxAccess` changes while a guest is connected. */
export class RememberedSandboxes implements SandboxDirectory {
  readonly #directory: SandboxDirectory;
  readonly #running = new Map<string, SandboxAccess>();

  constructor(directory: SandboxDirectory) {
    this.#directory = directory;
  }

  find(id: string): SandboxAccess | undefined {
    return this.#running.get(id) ?? this.#directory.find(id);
  }

  list(query: Parameters<SandboxDirectory["list"]>[0]): Iterable<SandboxAccess> {
    return this.#directory.list(query);
  }

  async enter(id: string, options: { readonly signal?: AbortSignal }): Promise<Guest> {
    const guest = await this.#directory.enter(id, options);
    const found = this.#running.has(id) ? undefined : this.#directory.find(id);
    if (found?.state === "running") {
      this.#running.set(id, found);
      void guest.closed.then(() => this.#running.delete(id));
    }
    return guest;
  }
}

export interface Logger {
  error(fields: object, message: string): void;
}
