import type { Client, SandboxConnection } from "../client.ts";
import { runWithPipes } from "./pipes.ts";
import { inSandbox } from "./session.ts";
import { DETACH_KEY_NAME, hasTerminal, reattachTerminal, runOnTerminal } from "./terminal.ts";

/** The server runs /bin/sh in its place in an image that has no bash. */
const LOGIN_SHELL = ["/bin/bash", "-l"];

export interface ShellOptions {
  readonly user?: string;
  /** The pid of a shell that was detached from. */
  readonly attach?: number;
}

/** Opens a login shell, and makes its exit code this process's. With no terminal it reads commands from a pipe. */
export async function attachShell(
  client: Client,
  sandbox: SandboxConnection,
  options: ShellOptions = {},
): Promise<"ended" | "detached"> {
  process.exitCode = await inSandbox(client, sandbox, options.user, (session) => {
    if (options.attach !== undefined) return reattachTerminal(session, options.attach);
    if (!hasTerminal()) return runWithPipes(session, { argv: LOGIN_SHELL });
    console.error(`Connected to ${session.sandboxId}. ${DETACH_KEY_NAME} detaches.`);
    return runOnTerminal(session, { argv: LOGIN_SHELL });
  });
  return process.exitCode === undefined ? "detached" : "ended";
}
