import { readFileSync } from "node:fs";
import { resolve } from "node:path";
import { type Command, InvalidArgumentError, Option } from "commander";
import { CliError } from "./errors.ts";

/** Reads `512`, `20GiB`, `20 gb` or `1.5G` as bytes. Every unit is binary, as it is for Docker and QEMU. */
export function parseSize(text: string): number {
  const match = /^(\d+(?:\.\d+)?|\.\d+)\s*(?:([kmgt])(?:i|ilo|ega|iga|era|ibi|ebi)?)?(?:b|bytes?)?$/i.exec(text.trim());
  const bytes = match ? Math.round(Number(match[1]) * 1024 ** " kmgt".indexOf(match[2]?.toLowerCase() ?? " ")) : NaN;
  if (!Number.isSafeInteger(bytes)) throw new InvalidArgumentError("Give a size such as 4096, 512MiB or 20GiB.");
  return bytes;
}

const isBareNumber = (text: string): boolean => /^[\d.]+$/.test(text.trim());

/** A size of which a few bytes cannot be meant. Whoever types `500` is thinking of some other unit. */
export function parseLargeSize(text: string): number {
  const bytes = parseSize(text);
  if (bytes === 0 || bytes >= 2 ** 20 || !isBareNumber(text)) return bytes;
  throw new InvalidArgumentError(`That would be bytes. Give a unit, as in ${text.trim()}MiB or ${text.trim()}GiB.`);
}

export function sizeBetween(least: string, most: string): (text: string) => number {
  return (text) => {
    const bytes = parseLargeSize(text);
    if (bytes >= parseSize(least) && bytes <= parseSize(most)) return bytes;
    throw new InvalidArgumentError(`Give a size from ${least} to ${most}.`);
  };
}

export function integerBetween(min: number, max: number): (text: string) => number {
  return (text) => {
    const value = /^\d+$/.test(text.trim()) ? Number(text) : NaN;
    if (!(value >= min && value <= max)) throw new InvalidArgumentError(`Give a whole number from ${min} to ${max}.`);
    return value;
  };
}

const UNIT_SECONDS: Record<string, number> = { s: 1, m: 60, h: 3600, d: 86_400, w: 604_800 };

const DURATION_PART =
  /(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|w(?:eeks?)?)\s*/giy;

/** Reads `300`, `90s`, `5m`, `5 min`, `1.5h`, `1h30m` or `30 days` as seconds. */
export function parseDuration(text: string): number {
  const whole = text.trim().replace(/^[\d.]+$/, "$&s");
  const parts = [...whole.matchAll(DURATION_PART)];
  const isRead = parts.length > 0 && parts.map(([part]) => part).join("") === whole;
  const sum = parts.reduce((sum, [, count, unit]) => sum + Number(count) * UNIT_SECONDS[unit[0].toLowerCase()], 0);
  const seconds = isRead ? Math.round(sum) : NaN;
  if (!(seconds < 2 ** 31)) throw new InvalidArgumentError("Give seconds, or a duration such as 90s, 5m, 2h or 30d.");
  return seconds;
}

/** A duration after which something is deleted. Whoever types `30` is thinking of days. */
export function parseAge(text: string): number {
  const seconds = parseDuration(text);
  if (/M(?![a-zA-Z])/.test(text)) {
    throw new InvalidArgumentError("M would be minutes. For months give days, as in 180d, and for minutes min.");
  }
  if (seconds === 0 || !isBareNumber(text)) return seconds;
  throw new InvalidArgumentError(`That would be seconds. Give a unit, as in ${text.trim()}d or ${text.trim()}h.`);
}

/** For what a timer waits out. One of more than 24 days would fire at once. */
export function durationBetween(least: string, most: string): (text: string) => number {
  return (text) => {
    const seconds = parseDuration(text);
    if (seconds >= parseDuration(least) && seconds <= parseDuration(most)) return seconds;
    throw new InvalidArgumentError(`Give a duration from ${least} to ${most}.`);
  };
}

/** Reads `2048` or `2GiB` as MiB, the unit of E2B's sizes. */
export function parseMebibytes(text: string): number {
  return /^\s*\d+\s*$/.test(text) ? Number(text) : Math.ceil(parseSize(text) / 2 ** 20);
}

/** Gathers a repeated `KEY=VALUE`. */
export function collectPair(text: string, earlier: Record<string, string> = {}): Record<string, string> {
  const split = text.indexOf("=");
  if (split < 1) throw new InvalidArgumentError("Give KEY=VALUE.");
  return { ...earlier, [text.slice(0, split)]: text.slice(split + 1) };
}

/** Gathers a repeated flag, whose values may hold commas. */
export const collectEach = (text: string, earlier: string[] = []): string[] => [...earlier, text];

/** Gathers a flag that is repeated, or holds a list with commas. */
export function collectList(text: string, earlier: string[] = []): string[] {
  const items = text.split(/[\s,]+/).filter(Boolean);
  if (items.length === 0) throw new InvalidArgumentError("Give one value, or several with commas between them.");
  return [...earlier, ...items];
}

/** Reads the file that a flag names, if it was given. */
export function textOfFile(flag: string, path: string | undefined): string | undefined {
  try {
    return path === undefined ? undefined : readFileSync(path, "utf8");
  } catch (error) {
    const { code } = error as NodeJS.ErrnoException;
    throw new CliError(`${flag}: cannot read ${path}: ${code}. Check the path and its mode.`);
  }
}

/** One failure does not keep the others from their turn. */
export async function forEachArgument(
  names: readonly string[],
  work: (name: string) => Promise<unknown>,
): Promise<void> {
  const failures: string[] = [];
  for (const name of names) {
    await work(name).catch((error) => {
      if (!(error instanceof CliError)) throw error;
      failures.push(error.message);
    });
  }
  if (failures.length > 0) throw new CliError([...new Set(failures)].join("\nvarve: "));
}

/** The server has another working directory. */
export function withAbsolutePath(image: string): string {
  return image.replace(
    /^(oci|oci-archive|docker-archive):([^:]+)/,
    (_, transport, path) => `${transport}:${resolve(path)}`,
  );
}

export const DEFAULT_TIMEOUT_SECONDS = 300;

export const timeoutOption = (): Option =>
  new Option("--timeout <duration>", "how long it may run, such as 90s or 2h")
    .argParser(parseDuration)
    .default(DEFAULT_TIMEOUT_SECONDS, "5m");

/** Sizes are in MiB. */
export interface ShapeFlags {
  readonly cpu?: number;
  readonly memory?: number;
  readonly diskSize?: number;
}

/** Adds an option that is also known by `aliases`, which the help leaves out. */
export function addAliasedOption(command: Command, option: Option, aliases: readonly string[]): Command {
  for (const flag of aliases) {
    const alias = new Option(`${flag} <value>`).hideHelp();
    command.addOption(Object.assign(alias, { parseArg: option.parseArg, attributeName: () => option.attributeName() }));
  }
  return command.addOption(option);
}

/** The aliases are AgentENV's. */
export function withShapeOptions(command: Command): Command {
  const cpu = new Option("--cpu <count>", "CPUs (default: 2, or 1 under emulation)");
  const memory = new Option("--memory <size>", "memory, in MiB or with a unit (default: 1024)");
  const disk = new Option("--disk-size <size>", "the least size of its sparse disk, likewise (default: 64GiB)");
  addAliasedOption(command, cpu.argParser(integerBetween(1, 64)), ["--cpu-count"]);
  addAliasedOption(command, memory.argParser(parseMebibytes), ["--memory-mb", "--mem"]);
  return addAliasedOption(command, disk.argParser(parseMebibytes), ["--disk-size-mb", "--disk-mb"]);
}

export const DEFAULT_DATA_DIRECTORY = "/var/lib/varve";

export function dataDirectoryOption(): Option {
  return new Option("--data-dir <dir>", "where Varve keeps its state")
    .env("VARVE_DATA_DIR")
    .default(DEFAULT_DATA_DIRECTORY);
}

export const DEFAULT_CACHE_BYTES = 20 * 2 ** 30;
