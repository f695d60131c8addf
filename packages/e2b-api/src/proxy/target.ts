import type { Duplex } from "node:stream";
import type { Guest } from "@varve/runtime";
import { hasCode, SandboxHttpError } from "../envd/errors.ts";
import type { SandboxAccess } from "../envd/sandboxes.ts";

export interface Target {
  readonly sandbox: SandboxAccess;
  readonly guest: Guest;
  readonly port: number;
  /** The path and the query. */
  readonly url: string;
}

export async function connectTo(guest: Guest, sandboxId: string, port: number, hopeful = false): Promise<Duplex> {
  try {
    return await guest.connectTcp(port, { hopeful });
  } catch (error) {
    if (!hasCode(error, "ECONNREFUSED")) throw error;
    throw new SandboxHttpError(502, "The sandbox is running but port is not open", { sandboxId, port });
  }
}
