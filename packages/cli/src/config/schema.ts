// The schema is the options of the commands that run until they are stopped. Each is also a variable and a key.
import type { Command, Option } from "commander";
import { collectEach, collectList, collectPair } from "../arguments.ts";

export const DEFAULT_FILE = "/etc/varve/varve.toml";
/** Each has a section of the file. */
export const SERVICES: readonly string[] = ["serve", "gateway", "scheduler", "controller"];
/** Never a flag, which every user of the host could read, nor a key. Each has a variable, and a setting NAME-file. */
export const SECRETS: readonly string[] = ["api-key", "cluster-token", "etcd-password"];
/** Options about the settings themselves. */
const NOT_SETTINGS = ["--config", "--show-config"];

export interface Setting {
  readonly key: string;
  readonly variable: string;
  readonly kind: "switch" | "value" | "list" | "pairs";
  readonly option: Option;
}

/** The settings of each service, by key. */
export type Schema = ReadonlyMap<string, ReadonlyMap<string, Setting>>;

export const keyOf = (option: Option): string => option.name().replace(/^no-/, "");

export const variableOf = (key: string): string => `VARVE_${key.toUpperCase().replaceAll("-", "_")}`;

function kindOf(option: Option): Setting["kind"] {
  const parser: unknown = option.parseArg;
  if (!option.required && !option.optional) return "switch";
  if (parser === collectPair) return "pairs";
  return parser === collectList || parser === collectEach ? "list" : "value";
}

export function settingsOf(command: Command): Map<string, Setting> {
  const settings = new Map<string, Setting>();
  for (const option of command.options) {
    if (!option.long || NOT_SETTINGS.includes(option.long)) continue;
    const key = keyOf(option);
    settings.set(key, { key, variable: variableOf(key), kind: kindOf(option), option });
  }
  return settings;
}

export function schemaOf(program: Command): Schema {
  const services = program.commands.filter((command) => SERVICES.includes(command.name()));
  return new Map(services.map((command) => [command.name(), settingsOf(command)]));
}

export const keysOf = (schema: Schema): Set<string> =>
  new Set([...schema.values()].flatMap((settings) => [...settings.keys()]));
