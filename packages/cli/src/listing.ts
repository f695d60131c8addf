import { type Command, Option } from "commander";
import { printJson, tableLines } from "./output.ts";

export interface OutputFlags {
  readonly output?: "table" | "json";
  readonly json?: boolean;
}

export function withOutputOptions(command: Command): Command {
  return command
    .addOption(
      new Option("-o, --output <format>", "by default a table on a terminal, and JSON in a pipe").choices([
        "table",
        "json",
      ]),
    )
    .option("--json", "the same as --output json");
}

export function wantsJson({ output, json }: OutputFlags): boolean {
  return json || (output ? output === "json" : !process.stdout.isTTY);
}

/** Keeps text from a guest or another user from steering the terminal. */
export function printable(text: string): string {
  return text.replace(/\p{Cc}/gu, (character) => `\\x${character.charCodeAt(0).toString(16).padStart(2, "0")}`);
}

/** The same, for text that keeps its lines and tabs. */
export const printableText = (text: string): string => text.replace(/[^\n\t]+/g, printable);

type Columns<Item> = Record<string, (item: Item) => string>;

export function listingLines<Item>(items: readonly Item[], columns: Columns<Item>): string[] {
  const cells = (item: Item): string[] => Object.values(columns).map((cell) => printable(cell(item)));
  return tableLines(Object.keys(columns), items.map(cells));
}

export function printListing<Item>(flags: OutputFlags, items: readonly Item[], columns: Columns<Item>): void {
  if (wantsJson(flags)) printJson(items);
  else console.log(listingLines(items, columns).join("\n"));
}

/** `5m ago`, or `in 2h`. */
export function relativeTime(iso: string): string {
  const seconds = Math.round((Date.parse(iso) - Date.now()) / 1000);
  const units = [
    ["d", 86_400],
    ["h", 3600],
    ["m", 60],
  ] as const;
  const [unit, size] = units.find(([, size]) => Math.abs(seconds) >= size) ?? ["s", 1];
  const span = `${Math.floor(Math.abs(seconds) / size)}${unit}`;
  return seconds > 0 ? `in ${span}` : `${span} ago`;
}
