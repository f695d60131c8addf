import { InvalidArgumentError, Option } from "commander";

/** Reads `512`, `20GiB`, `20 gb` or `1.5G` as bytes. Every unit is binary, as it is for Docker and QEMU. */
export function parseSize(text: string): number {
  const match = /^\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?\s*$/i.exec(text);
  const bytes = match ? Math.round(Number(match[1]) * 1024 ** " kmgt".indexOf(match[2]?.toLowerCase() ?? " ")) : NaN;
  if (!Number.isSafeInteger(bytes)) throw new InvalidArgumentError("Give a size such as 4096, 512MiB or 20GiB.");
  return bytes;
}

export function integerBetween(min: number, max: number): (text: string) => number {
  return (text) => {
    const value = /^\d+$/.test(text.trim()) ? Number(text) : NaN;
    if (!(value >= min && value <= max)) throw new InvalidArgumentError(`Give a whole number from ${min} to ${max}.`);
    return value;
  };
}

const UNIT_SECONDS: Record<string, number> = { s: 1, m: 60, h: 3600, d: 86_400, w: 604_800 };

/** Reads `300`, `90s`, `5m`, `5 min`, `1.5h` or `30 days` as seconds. */
export function parseDuration(text: string): number {
  const match = /^\s*(\d+(?:\.\d+)?)\s*(|s|secs?|seconds?|m|mins?|minutes?|h|hours?|d|days?|w|weeks?)\s*$/i.exec(text);
  const seconds = match ? Math.round(Number(match[1]) * UNIT_SECONDS[match[2][0]?.toLowerCase() ?? "s"]) : NaN;
  if (!(seconds < 2 ** 31)) throw new InvalidArgumentError("Give seconds, or a duration such as 90s, 5m, 2h or 30d.");
  return seconds;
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

export const DEFAULT_DATA_DIRECTORY = "/var/lib/varve";

export function dataDirectoryOption(): Option {
  return new Option("--data-dir <dir>", "where Varve keeps its state")
    .env("VARVE_DATA_DIR")
    .default(DEFAULT_DATA_DIRECTORY);
}
