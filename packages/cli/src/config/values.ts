// Turns what a variable or the file holds into what the flag would have given.
import { resolve } from "node:path";
import { InvalidArgumentError } from "commander";
import { CliError } from "../errors.ts";
import type { Setting } from "./schema.ts";

const SHOWN_LENGTH_MAX = 80;
const PATH_PLACEHOLDER = /<(file|dir|location)>/;
const HAS_SCHEME = /:\/\/|^s3:/i;

export interface Given {
  /** Text, or whatever TOML has. */
  readonly value: unknown;
  /** The variable, or the file and line. */
  readonly origin: string;
  /** What a relative path starts from, if not the working directory. */
  readonly directory?: string;
}

export const isTable = (value: unknown): value is Record<string, unknown> =>
  typeof value === "object" && value !== null && !Array.isArray(value) && !(value instanceof Date);

export const withoutPasswords = (text: string): string => text.replace(/(?<=\/\/)[^/\s]*@/g, "***@");

function textOf(value: unknown): string {
  if (typeof value === "object") throw new InvalidArgumentError("Give one value, such as text in quotes or a number.");
  const text = String(value).trim();
  if (text === "") throw new InvalidArgumentError("Give a value, or leave the setting out.");
  return text;
}

function parseSwitch(text: string): boolean {
  if (/^(true|1|yes|on)$/i.test(text)) return true;
  if (/^(false|0|no|off)$/i.test(text)) return false;
  throw new InvalidArgumentError("Give true or false.");
}

function itemsOf(value: unknown, { kind }: Setting): string[] {
  if (Array.isArray(value)) return value.map(textOf);
  if (kind === "pairs" && isTable(value)) {
    return Object.entries(value).map(([name, item]) => `${name}=${item === "" ? "" : textOf(item)}`);
  }
  if (typeof value === "object") throw new InvalidArgumentError('Give a list, such as ["a", "b"].');
  return String(value)
    .split(/[,\n]/)
    .map((item) => item.trim())
    .filter(Boolean);
}

function parse(setting: Setting, { value, directory }: Given): unknown {
  const { kind, option } = setting;
  const add = (earlier: unknown, text: string): unknown => (option.parseArg ? option.parseArg(text, earlier) : text);
  if (kind === "switch") return parseSwitch(textOf(value));
  if (typeof value === "boolean") throw new InvalidArgumentError("It is no switch. Give a value, or leave it out.");
  if (kind !== "value") return itemsOf(value, setting).reduce(add, undefined);
  const text = textOf(value);
  const isPath = directory !== undefined && PATH_PLACEHOLDER.test(option.flags) && !HAS_SCHEME.test(text);
  if (isPath && text.startsWith("~")) throw new InvalidArgumentError("Only a shell knows ~. Give the whole path.");
  return add(undefined, isPath ? resolve(directory, text) : option.argChoices ? text.toLowerCase() : text);
}

/** An empty list gives `undefined`. */
export function parseGiven(setting: Setting, given: Given): unknown {
  try {
    return parse(setting, given);
  } catch (error) {
    if (!(error instanceof InvalidArgumentError)) throw error;
    const written = JSON.stringify(given.value, (_, item) => (typeof item === "bigint" ? String(item) : item));
    const shown = withoutPasswords(written).slice(0, SHOWN_LENGTH_MAX);
    throw new CliError(`${given.origin}: ${setting.key} cannot be ${shown}. ${error.message}`);
  }
}
