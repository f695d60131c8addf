// The TOML file. All of it is checked, whichever command reads it.
import { createReadStream } from "node:fs";
import { dirname, resolve } from "node:path";
import { buffer } from "node:stream/consumers";
import { parse, TomlError } from "smol-toml";
import { CliError } from "../errors.ts";
import { nearest } from "./nearest.ts";
import { keysOf, type Schema, SECRETS, variableOf } from "./schema.ts";
import { type Given, isTable, parseGiven } from "./values.ts";

const FILE_BYTES_MAX = 1 << 20;
const TOP = "";

/** What the file gives each service, by key. */
export type FileSettings = ReadonlyMap<string, ReadonlyMap<string, Given>>;

async function readText(path: string): Promise<string> {
  const bytes = await buffer(createReadStream(path, { end: FILE_BYTES_MAX })).catch((cause) => {
    const mend = cause.code === "EACCES" ? "Run this as root, or name another with --config." : "Check the path.";
    throw new CliError(`Cannot read the configuration file ${path} (${cause.code}). ${mend}`, { cause });
  });
  if (bytes.length > FILE_BYTES_MAX) throw new CliError(`${path} is larger than 1 MiB. Is it the configuration file?`);
  try {
    // The decoder drops a byte order mark.
    if (!bytes.includes(0)) return new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {}
  throw new CliError(`${path} is not UTF-8 text, which TOML must be. Save it as UTF-8.`);
}

function mendFor(reason: string, line: string): string {
  if (reason.includes("redefine")) return "Give each key once, and several values as a list.";
  if (line.includes("\r")) return "End lines with LF or CRLF, not with CR alone.";
  if (/[^\S \t]/.test(line)) return "The line has a no-break space or the like, as from a web page. Type plain spaces.";
  return 'Write KEY = VALUE, with straight quotes around all but numbers, as in cache-size = "20GiB".';
}

/** The parser's own message quotes the line, which may hold a secret. */
function parseToml(text: string, path: string): Record<string, unknown> {
  try {
    return parse(text, { integersAsBigInt: "asNeeded" });
  } catch (error) {
    if (!(error instanceof TomlError)) throw error;
    const reason = error.message.split("\n")[0].replace("Invalid TOML document: ", "");
    const mend = mendFor(reason, text.split(/\r?\n/)[error.line - 1] ?? "");
    throw new CliError(`${path}:${error.line}: this is not TOML: ${reason}. ${mend}`);
  }
}

/** The parser keeps no positions. This finds where a key is first named, as a key or in a heading. */
function lineOf(text: string, section: string, name: string): number | undefined {
  const wanted = section === TOP ? [name] : [section, name];
  const pathOf = (dotted: string): string[] => dotted.split(".").map((part) => part.trim().replace(/["']/g, ""));
  let heading: string[] = [];
  for (const [index, line] of text.split("\n").entries()) {
    const [, opened, assigned] = /^(?:\[+([^\]]*)\]|([^=#]*)=)/.exec(line.trim()) ?? [];
    if (opened !== undefined) heading = pathOf(opened);
    const path = assigned === undefined ? heading : [...heading, ...pathOf(assigned)];
    if (wanted.every((part, depth) => path[depth] === part)) return index + 1;
  }
  return undefined;
}

function whyNoSection(schema: Schema, name: string, table: object): string {
  const service = nearest(name, schema.keys());
  const flat = nearest([name, ...Object.keys(table).slice(0, 1)].join("-"), keysOf(schema)).name;
  const hint = service.isClose ? `[${service.name}]` : `the key ${flat}, above any section`;
  return `there is no section [${name}]. The nearest is ${hint}.`;
}

function whyNoKey(schema: Schema, section: string, key: string): string {
  if (SECRETS.includes(key)) {
    return `${key} is a secret, which this file does not take. Use ${key}-file, or the variable ${variableOf(key)}.`;
  }
  const owners = [...schema].filter(([, settings]) => settings.has(key)).map(([service]) => `[${service}]`);
  if (owners.length > 0) return `${key} is no setting of [${section}]. Move it to ${owners.join(" or ")}.`;
  if (schema.has(key)) return `${key} is a section. Write it as [${key}], on a line of its own.`;
  const own = nearest(key, schema.get(section)?.keys() ?? keysOf(schema));
  const any = nearest(key, [...keysOf(schema), ...SECRETS]);
  const name = any.isClose && (!own.isClose || SECRETS.includes(any.name)) ? any.name : own.name;
  const hint = `there is no setting ${JSON.stringify(key)}. The nearest is ${name}.`;
  const isElsewhere = !(schema.get(section) ?? keysOf(schema)).has(name);
  return isElsewhere ? `${hint} But ${whyNoKey(schema, section, name)}` : hint;
}

export async function readSettingsFile(path: string, schema: Schema): Promise<FileSettings> {
  const text = await readText(path);
  const entries = Object.entries(parseToml(text, path));
  const isSection = ([name, value]: [string, unknown]): boolean => schema.has(name) && isTable(value);
  const found = new Map([...schema.keys()].map((service) => [service, new Map<string, Given>()]));

  const take = (section: string, table: [string, unknown][]): void => {
    const seen = new Set<string>();
    for (const [name, value] of table) {
      const key = name.replaceAll("_", "-");
      const line = lineOf(text, section, name) ?? lineOf(text, TOP, section);
      const given = { value, origin: line ? `${path}:${line}` : path, directory: dirname(resolve(path)) };
      if (seen.has(key)) throw new CliError(`${given.origin}: ${key} is set twice. Remove one.`);
      seen.add(key);
      const takers = [...schema].flatMap(([service, settings]) => {
        const setting = section === TOP || section === service ? settings.get(key) : undefined;
        return setting ? [{ service, setting }] : [];
      });
      const isHeading = /^\s*\[/.test(text.split("\n")[(line ?? 0) - 1] ?? "");
      if (
        section === TOP &&
        isTable(value) &&
        (takers.length === 0 || (isHeading && takers[0].setting.kind !== "pairs"))
      ) {
        throw new CliError(`${given.origin}: ${whyNoSection(schema, name, value)}`);
      }
      if (takers.length === 0) throw new CliError(`${given.origin}: ${whyNoKey(schema, section, key)}`);
      for (const { service, setting } of takers) {
        parseGiven(setting, given);
        found.get(service)?.set(key, given);
      }
    }
  };
  take(
    TOP,
    entries.filter((entry) => !isSection(entry)),
  );
  for (const [section, table] of entries.filter(isSection)) take(section, Object.entries(table as object));
  return found;
}
