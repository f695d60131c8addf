// Follows template builds, which go on in the server whether or not anyone watches.
import { setTimeout } from "node:timers/promises";
import { type Client, segment } from "./client.ts";
import { CliError } from "./errors.ts";
import { printable, printableText } from "./listing.ts";

const POLL_MS = 200;

export interface BuildAddress {
  readonly templateID: string;
  readonly buildID: string;
}

interface BuildStatus {
  readonly status: "waiting" | "building" | "ready" | "error";
  readonly logEntries: readonly { readonly level: string; readonly message: string }[];
  readonly reason?: { readonly message: string; readonly step?: string };
}

export const watchHint = ({ templateID }: BuildAddress): string =>
  `The build goes on. 'varve template watch ${templateID}' follows it.`;

/** Prints the log on standard error until the template is ready. Throws if the build fails. */
export async function followBuild(
  client: Client,
  build: BuildAddress,
  { timeoutSeconds = Infinity }: { readonly timeoutSeconds?: number } = {},
): Promise<void> {
  const path = `/templates/${segment(build.templateID)}/builds/${segment(build.buildID)}/status`;
  const deadline = Date.now() + 1000 * timeoutSeconds;
  for (let offset = 0; ; ) {
    const { status, logEntries, reason } = await client.call<BuildStatus>("GET", `${path}?logsOffset=${offset}`);
    offset += logEntries.length;
    for (const { level, message } of logEntries) {
      if (level !== "debug") console.error(printableText(message.trimEnd()));
    }
    const isOver = status === "ready" || status === "error";
    if (!isOver && Date.now() > deadline) throw new CliError(`It is not ready yet. ${watchHint(build)}`);
    if (logEntries.length > 0) continue;
    if (status === "ready") return;
    if (status === "error") throw new CliError(`The build failed: ${printable(reason?.message ?? "see its log.")}`);
    await setTimeout(POLL_MS);
  }
}
