import { setTimeout } from "node:timers/promises";
import { type Command, Option } from "commander";
import { parseDuration } from "../arguments.ts";
import { Client, segment } from "../client.ts";
import { CliError } from "../errors.ts";
import { type OutputFlags, printable, wantsJson, withOutputOptions } from "../listing.ts";
import { printJson } from "../output.ts";

const POLL_MS = 500;
const LEVELS = ["debug", "info", "warn", "error"];

interface Entry {
  readonly timestamp: string;
  readonly level: string;
  readonly message: string;
  readonly fields: Readonly<Record<string, string>>;
}

interface LogFlags extends OutputFlags {
  readonly follow?: boolean;
  readonly since?: number;
  readonly level: string;
}

function lineOf({ timestamp, level, message, fields }: Entry): string {
  const pairs = Object.entries(fields).map((pair) => pair.join("="));
  return printable([timestamp, level.toUpperCase().padEnd(5), message, ...pairs].join("  "));
}

async function* entriesOf(client: Client, id: string, flags: LogFlags): AsyncGenerator<Entry> {
  const read = async (cursor: number): Promise<Entry[]> => {
    const path = `/v2/sandboxes/${segment(id)}/logs?cursor=${cursor}&level=${flags.level}`;
    return (await client.call<{ logs: Entry[] }>("GET", path)).logs;
  };
  let cursor = flags.since === undefined ? 0 : Math.max(0, Date.now() - 1000 * flags.since);
  let wasAway = false;
  for (let page = await read(cursor); page.length > 0 || flags.follow; ) {
    yield* page;
    // No two entries share a time.
    if (page.length > 0) cursor = Date.parse(page[page.length - 1].timestamp) + 1;
    else await setTimeout(POLL_MS);
    try {
      page = await read(cursor);
      // A lost sandbox keeps its log, and only its description says that it has ended.
      if (flags.follow && page.length === 0) await client.call("GET", `/sandboxes/${segment(id)}`);
      wasAway = false;
    } catch (error) {
      if (!(error instanceof CliError)) throw error;
      if (error.status === 404) {
        yield* await read(cursor).catch(() => []);
        return console.error("The sandbox has ended.");
      }
      if (!flags.follow || !error.isAway) throw error;
      if (!wasAway) console.error("Waiting for the server, which does not answer.");
      [page, wasAway] = [[], true];
    }
  }
}

async function showLogs(prefix: string, flags: LogFlags): Promise<void> {
  const client = new Client();
  const entries = entriesOf(client, await client.sandboxId(prefix), flags);
  if (wantsJson(flags) && !flags.follow) return printJson(await Array.fromAsync(entries));
  for await (const entry of entries) console.log(wantsJson(flags) ? JSON.stringify(entry) : lineOf(entry));
}

export function addLogsCommand(program: Command): void {
  const command = program
    .command("logs")
    .description("show a sandbox's life, its commands and its kernel's messages")
    .argument("<id>")
    .option("-f, --follow", "go on until the sandbox ends; JSON is then one entry a line")
    .option("--since <duration>", "only the latest, such as 10m", parseDuration)
    .addOption(new Option("--level <level>", "only this and worse").choices(LEVELS).default("info"));
  withOutputOptions(command).action(showLogs);
}
