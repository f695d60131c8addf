import { type Command, Option } from "commander";
import { collectPair, forEachArgument, integerBetween, parseDuration, timeoutOption } from "../arguments.ts";
import { Client, type Safety, type SandboxConnection, segment } from "../client.ts";
import { CliError } from "../errors.ts";
import { type OutputFlags, printable, printListing, relativeTime, withOutputOptions } from "../listing.ts";
import { formatBytes } from "../output.ts";
import { describeSafety, WAIT_HELP, waitUntilPublished } from "../safety.ts";
import { addLogsCommand } from "./logs.ts";
import { addStartCommand } from "./start.ts";

interface Listed {
  readonly sandboxID: string;
  readonly templateID: string;
  readonly alias?: string;
  readonly state: string;
  readonly startedAt: string;
  readonly endAt: string;
  readonly cpuCount: number;
  readonly memoryMB: number;
  readonly safety?: Safety;
}

interface PauseFlags {
  readonly diskOnly?: boolean;
  readonly wait?: boolean;
}

const pathOf = async (client: Client, prefix: string): Promise<string> =>
  `/sandboxes/${segment(await client.sandboxId(prefix))}`;

async function list(flags: OutputFlags & { state?: string; metadata?: Record<string, string> }): Promise<void> {
  const pairs = Object.entries(flags.metadata ?? {}).map((pair) =>
    pair.map((part) => segment(segment(part))).join("="),
  );
  const sandboxes = await new Client().list<Listed>("/v2/sandboxes", { state: flags.state, metadata: pairs.join("&") });
  printListing(flags, sandboxes, {
    ID: (sandbox) => sandbox.sandboxID,
    TEMPLATE: (sandbox) => sandbox.alias ?? sandbox.templateID,
    STATE: (sandbox) => sandbox.state,
    CPUS: (sandbox) => String(sandbox.cpuCount),
    MEMORY: (sandbox) => formatBytes(sandbox.memoryMB * 2 ** 20),
    STARTED: (sandbox) => relativeTime(sandbox.startedAt),
    ENDS: (sandbox) => (sandbox.state === "running" ? relativeTime(sandbox.endAt) : ""),
    "SAFE FROM": (sandbox) => describeSafety(sandbox.safety),
  });
}

async function pause(id: string, flags: PauseFlags): Promise<void> {
  const client = new Client();
  const path = await pathOf(client, id);
  await client.call("POST", `${path}/pause`, { memory: !flags.diskOnly }).catch((error) => {
    // It is paused already. Asking again is how to wait for a pause that was made without --wait.
    if (!(error instanceof CliError && error.status === 409 && /paused/.test(error.message))) throw error;
  });
  if (flags.wait) await waitUntilPublished(() => client.call("GET", path));
}

async function fork(id: string, flags: { count: number; timeout: number }): Promise<void> {
  const client = new Client();
  type Outcome = { sandbox?: SandboxConnection; error?: { message: string } };
  const outcomes = await client.call<Outcome[]>("POST", `${await pathOf(client, id)}/fork`, flags);
  for (const [index, { sandbox, error }] of outcomes.entries()) {
    if (sandbox) console.log(sandbox.sandboxID);
    else console.error(`varve: child ${index + 1} did not start: ${printable(`${error?.message}`)}`);
  }
  if (outcomes.some(({ error }) => error)) process.exitCode = 1;
}

export function addSandboxCommands(program: Command): void {
  addStartCommand(program);
  addLogsCommand(program);
  withOutputOptions(program.command("ls"))
    .alias("list")
    .description("list sandboxes")
    .addOption(new Option("--state <state>", "only these").choices(["running", "paused"]))
    .option("--metadata <KEY=VALUE>", "only those with this label (repeatable)", collectPair)
    .action(list);

  program
    .command("rm")
    .aliases(["delete", "kill"])
    .description("kill sandboxes, running or paused")
    .argument("<id...>")
    .action((ids: string[]) => {
      const client = new Client();
      return forEachArgument(ids, async (id) => client.call("DELETE", await pathOf(client, id)));
    });

  program
    .command("pause")
    .description("save a sandbox, and free its process and memory")
    .argument("<id...>")
    .option("--disk-only", "keep no memory, so that resuming is a boot")
    .option("--wait", WAIT_HELP)
    .action((ids: string[], flags: PauseFlags) => forEachArgument(ids, (id) => pause(id, flags)));

  program
    .command("resume")
    .description("let a paused sandbox run on")
    .argument("<id...>")
    .addOption(timeoutOption())
    .option("--disk-only", "boot from its disk, and drop its memory")
    .action((ids: string[], flags: { timeout: number; diskOnly?: boolean }) => {
      const client = new Client();
      const request = { timeout: flags.timeout, memory: !flags.diskOnly };
      return forEachArgument(ids, async (id) => client.call("POST", `/v2${await pathOf(client, id)}/connect`, request));
    });

  program
    .command("timeout")
    .description("set how long a sandbox may run from now")
    .argument("<id>")
    .argument("<duration>", "such as 90s or 2h", parseDuration)
    .action(async (id: string, timeout: number) => {
      const client = new Client();
      await client.call("POST", `${await pathOf(client, id)}/timeout`, { timeout });
    });

  program
    .command("fork")
    .description("start copies of a running sandbox, and print their IDs")
    .argument("<id>")
    .option("-n, --count <number>", "how many", integerBetween(1, 100), 1)
    .addOption(timeoutOption())
    .action(fork);
}
