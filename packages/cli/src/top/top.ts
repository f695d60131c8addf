import { setTimeout } from "node:timers/promises";
import { Client } from "../client.ts";
import type { TopFlags } from "../commands/top.ts";
import { listingLines, printable, relativeTime, wantsJson } from "../listing.ts";
import { formatBytes, printJson } from "../output.ts";
import { type Look, look, type NodeView, type SandboxView } from "./look.ts";

const SCREEN = { enter: "\x1b[?1049h\x1b[?25l", leave: "\x1b[?25h\x1b[?1049l", clear: "\x1b[H\x1b[J" };
/** `q`, and Ctrl-C and Ctrl-D, which a terminal in raw mode passes on. */
const QUIT_KEYS = ["q", "\x03", "\x04"];

const share = (used = 0, total = 0): string => `${formatBytes(used)} / ${formatBytes(total)}`;

const NODE_COLUMNS: Record<string, (node: NodeView) => string> = {
  NODE: ({ id }) => id,
  STATUS: ({ status }) => status,
  RUNNING: ({ sandboxCount }) => `${sandboxCount}`,
  STARTING: ({ sandboxStartingCount }) => `${sandboxStartingCount}`,
  PAUSED: ({ sandboxPausedCount }) => `${sandboxPausedCount}`,
  CPU: ({ metrics }) => `${metrics.cpuPercent}% of ${metrics.cpuCount}`,
  MEMORY: ({ metrics }) => share(metrics.memoryUsedBytes, metrics.memoryTotalBytes),
  OVERCOMMIT: ({ metrics }) => (metrics.allocatedMemoryBytes / metrics.memoryTotalBytes).toFixed(2),
  DISK: ({ metrics }) => share(metrics.disks[0]?.usedBytes, metrics.disks[0]?.totalBytes),
};

const SANDBOX_COLUMNS: Record<string, (sandbox: SandboxView) => string> = {
  SANDBOX: ({ sandboxID }) => sandboxID,
  CPU: ({ metrics, cpuCount }) => (metrics ? `${Math.round(metrics.cpuUsedPct)}% of ${cpuCount}` : "-"),
  MEMORY: ({ metrics }) => (metrics ? share(metrics.memUsed, metrics.memTotal) : "-"),
  DISK: ({ metrics }) => (metrics ? share(metrics.diskUsed, metrics.diskTotal) : "-"),
  STARTED: ({ startedAt }) => relativeTime(startedAt),
  TEMPLATE: ({ alias, templateID }) => alias ?? templateID,
  TEAM: ({ team }) => team,
  NODE: ({ nodeID }) => nodeID,
};

function linesOf({ nodes, silentNodes, sandboxes }: Look): string[] {
  return [
    ...(nodes ? listingLines(nodes, NODE_COLUMNS) : ["Only an admin key sees the nodes."]),
    ...silentNodes.map((id) => `${printable(id)} does not answer, so its sandboxes are not shown.`),
    "",
    ...(sandboxes.length > 0 ? listingLines(sandboxes, SANDBOX_COLUMNS) : ["No sandbox is running."]),
  ];
}

function draw(lines: readonly string[]): void {
  const { stdout } = process;
  const [columns, rows] = [stdout.columns || 80, Math.max(2, stdout.rows || 24)];
  const shown = lines.length > rows ? [...lines.slice(0, rows - 1), `and ${lines.length - rows + 1} more`] : lines;
  stdout.write(SCREEN.clear + shown.map((line) => line.slice(0, columns)).join("\n"));
}

/** Until the process ends. A request that hangs must not keep the user from leaving. */
function takeScreen(): void {
  const { stdin, stdout } = process;
  process.once("exit", () => stdout.write(SCREEN.leave));
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) process.once(signal, () => process.exit());
  stdout.write(SCREEN.enter);
  if (!stdin.isTTY) return;
  stdin.setRawMode(true).on("data", (keys) => {
    if (QUIT_KEYS.some((key) => keys.includes(key))) process.exit();
  });
}

export async function top(flags: TopFlags): Promise<void> {
  const { interval, sort } = flags;
  const client = new Client();
  const first = await look(client, sort);
  if (wantsJson(flags)) return printJson(first);
  if (flags.once || !process.stdout.isTTY) return console.log(linesOf(first).join("\n"));

  takeScreen();
  const titled = (body: string[]): string[] => [
    `${client.url.origin} at ${new Date().toTimeString().slice(0, 8)}, by ${sort}. Press q to leave.`,
    "",
    ...body,
  ];
  let lines = titled(linesOf(first));
  process.stdout.on("resize", () => draw(lines));
  for (;;) {
    draw(lines);
    await setTimeout(1000 * interval);
    // The server may be restarting.
    lines = titled(await look(client, sort).then(linesOf, (error: Error) => [printable(error.message)]));
  }
}
