import type { Writable } from "node:stream";
import type { Guest } from "@varve/runtime";
import type { SandboxAccess, SandboxDirectory } from "./sandboxes.ts";

/** How requests find sandboxes and get to their guests. */
export class Entrance {
  readonly #sandboxes: SandboxDirectory;
  /** Spares each request a read of the records: none of this changes while a guest is connected. */
  readonly #running = new Map<string, SandboxAccess>();

  constructor(sandboxes: SandboxDirectory) {
    this.#sandboxes = sandboxes;
  }

  find(id: string): SandboxAccess | undefined {
    return this.#running.get(id) ?? this.#sandboxes.find(id);
  }

  /** The sandbox counts as in use until the client's `connection` closes. */
  async enter(id: string, connection: Writable, signal: AbortSignal): Promise<Guest> {
    signal.throwIfAborted();
    const use = this.#sandboxes.use(id);
    connection.once("close", () => use[Symbol.dispose]());
    const guest = await this.#sandboxes.enter(id, { signal });
    const found = this.#running.has(id) ? undefined : this.#sandboxes.find(id);
    if (found?.state === "running") {
      this.#running.set(id, found);
      void guest.closed.then(() => this.#running.delete(id));
    }
    return guest;
  }
}
