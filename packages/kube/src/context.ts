import type { Manager } from "./control/manager.ts";
import type { Strings } from "./control/objects.ts";
import type { Sandbox, SandboxClaim } from "./kinds.ts";
import type { VarveClient } from "./varve/client.ts";
import type { Images } from "./varve/images.ts";

/** What every reconciler works with, for one term as the leader. */
export interface Context {
  readonly manager: Manager;
  readonly varve: VarveClient;
  readonly images: Images;
  /** Aborts when the term ends. */
  readonly signal: AbortSignal;
}

/** Where Varve's own kinds take part in agent-sandbox's. Each may throw a `Problem`. */
export interface Hooks {
  /** The ID of a snapshot that a new machine starts from, in place of the image. */
  startFrom(sandbox: Sandbox): Promise<string | undefined>;
  /** Annotations for the Sandbox of a claim that no warm one can serve. */
  coldStart(claim: SandboxClaim): Strings | undefined;
  /**
   * Runs on each pass over a running Sandbox before its command starts, and on each pass over a claim
   * before that is called ready. A claim waits for it, so it must cost nothing where there is nothing to do.
   */
  prepare(sandbox: Sandbox, sandboxId: string): Promise<void>;
}
