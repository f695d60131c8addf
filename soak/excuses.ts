// The errors that the docs allow during each fault. Any other is a finding.
import { AssertionError } from "node:assert";
import { CommandExitError } from "e2b";

export type Fault = "server kill" | "daemon kill" | "registry outage" | "full disk";

const ALLOWED: Record<Fault, RegExp | undefined> = {
  // The connection breaks, and a build is marked failed. No status is allowed.
  "server kill": /ECONNRESET|EPIPE|UND_ERR_SOCKET|other side closed|fetch failed|terminated|server stopped/,
  // Its devices' users wait, and see no error.
  "daemon kill": undefined,
  // Pulls, builds and cold starts fail. Guests wait.
  "registry outage": /IMAGE_REGISTRY|REMOTE_UNAVAILABLE/,
  "full disk": /\b507: |is full\. Free some space/,
};

/** An error's message and code, and those of its causes. */
export function describeError(error: unknown): string {
  if (!(error instanceof Error)) return String(error);
  const code = "code" in error ? ` (${error.code})` : "";
  const output = error instanceof CommandExitError ? `: ${error.stderr}` : "";
  return `${error.name}: ${error.message}${code}${output}${error.cause ? ` <- ${describeError(error.cause)}` : ""}`;
}

/** Gives the one of `faults` that allows the error. A wrong result is never allowed. */
export function excuseFor(error: unknown, faults: readonly Fault[]): Fault | undefined {
  if (error instanceof AssertionError || error instanceof CommandExitError) return undefined;
  return faults.find((fault) => ALLOWED[fault]?.test(describeError(error)));
}
