import type { Sandboxes, SandboxInfo } from "@varve/runtime";
import { type Caller, teamFilter } from "./caller.ts";

export interface SandboxRequest {
  readonly caller: Caller;
  readonly params: { readonly sandboxID: string };
}

/** The sandbox that a request names. Another team's gets the same answer as one that never was. */
export function ownSandbox(sandboxes: Sandboxes, { caller, params }: SandboxRequest): Promise<SandboxInfo> {
  return sandboxes.get(params.sandboxID, { team: teamFilter(caller) });
}
