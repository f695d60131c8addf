// A flag comes before a variable, a variable before the file, and the file before a default.
import { existsSync } from "node:fs";
import type { Command } from "commander";
import { CliError } from "../errors.ts";
import { readSettingsFile } from "./file.ts";
import { nearest } from "./nearest.ts";
import { DEFAULT_FILE, keysOf, type Schema, SECRETS, settingsOf, variableOf } from "./schema.ts";
import { parseGiven } from "./values.ts";

/** Variables that are no service's setting: the clients', and those that name the file and the addon. */
const OTHER_VARIABLES = ["url", "ca-file", "team", "config", "native-addon"];

export interface Resolved {
  readonly key: string;
  readonly value: unknown;
  readonly origin: string;
}

type Environment = NodeJS.ProcessEnv;

/** Sets those options of `command` that are settings of `service`. An empty variable counts as none. */
export async function resolveSettings(
  command: Command,
  service: string,
  schema: Schema,
  env: Environment,
): Promise<Resolved[]> {
  const named: string | undefined = command.getOptionValue("config") ?? (env.VARVE_CONFIG?.trim() || undefined);
  const path = named ?? (existsSync(DEFAULT_FILE) ? DEFAULT_FILE : undefined);
  const inFile = path === undefined ? undefined : (await readSettingsFile(path, schema)).get(service);
  const secretsInVariables = SECRETS.filter((name) => env[variableOf(name)]?.trim()).map((name) => `${name}-file`);

  const own = [...settingsOf(command).values()].filter(({ key }) => schema.get(service)?.has(key));
  return own.map((setting) => {
    const { key, variable } = setting;
    const attribute = setting.option.attributeName();
    const current: unknown = command.getOptionValue(attribute);
    if (command.getOptionValueSource(attribute) === "cli") {
      // As from a shell's variable that is not set.
      if ([current].flat().includes("")) throw new CliError(`--${key} is empty. Give a value, or leave it out.`);
      return { key, value: current, origin: "flag" };
    }
    const text = env[variable]?.trim();
    const filed = secretsInVariables.includes(key) ? undefined : inFile?.get(key);
    const given = text ? { value: text, origin: variable } : filed;
    if (!given) return { key, value: current, origin: "default" };
    const value = parseGiven(setting, given) ?? setting.option.defaultValue;
    command.setOptionValueWithSource(attribute, value, text ? "env" : "config");
    return { key, value, origin: given.origin };
  });
}

/** Only warnings, and only for near misses: Kubernetes, for one, makes up `VARVE_*` variables for a Service. */
export function misspeltVariables(schema: Schema, env: Environment): string[] {
  const keys = [...keysOf(schema), ...SECRETS, ...OTHER_VARIABLES];
  const known = new Set(keys.map(variableOf));
  return Object.keys(env)
    .filter((variable) => /^VARVE_/i.test(variable) && !known.has(variable))
    .flatMap((variable) => {
      const { name, isClose } = nearest(variable.slice("VARVE_".length), keys);
      return isClose ? [`${variable} is no setting, and is ignored. The nearest is ${variableOf(name)}.`] : [];
    });
}
