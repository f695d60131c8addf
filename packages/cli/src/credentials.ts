// Which server the client commands speak to, and as whom.
import { mkdirSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, join } from "node:path";
import { parseEnv } from "node:util";
import { keyFromEnvironment, storedKey } from "./api-key.ts";
import { DEFAULT_DATA_DIRECTORY } from "./arguments.ts";
import { CliError } from "./errors.ts";

export const DEFAULT_URL = "http://127.0.0.1:8000";
const FIELDS = { url: "url", api_key: "key", ca_file: "caFile", team: "team" } as const;
const WORD = /^[\x21-\x7e]+$/;

export interface Credentials {
  readonly url: URL;
  readonly key: string;
  /** The certificate that a server with TLS is checked against, in place of the system's. */
  readonly caFile?: string;
  /** The team that an admin's key acts as. */
  readonly team?: string;
}

export const credentialsFile = (): string =>
  join(process.env.XDG_CONFIG_HOME || join(homedir(), ".config"), "varve", "credentials");

export const isLoopback = ({ hostname }: URL): boolean => ["127.0.0.1", "localhost", "[::1]"].includes(hostname);

/** `what` names the text's source. The text is never shown, since it may be a key in the wrong place. */
export function parseUrl(text: string, what: string): URL {
  const url = URL.parse(text.includes("://") ? text : `http://${text}`);
  if (url && /^https?:$/.test(url.protocol) && /^([\w.-]+|\[.*\])$/.test(url.hostname) && !url.username) return url;
  throw new CliError(`${what} must be a URL such as ${DEFAULT_URL}.`);
}

export function checkWord(text: string, what: string): string {
  if (WORD.test(text)) return text;
  throw new CliError(`${what} must be printable ASCII, with no spaces.`);
}

export function readCredentials(): Credentials | undefined {
  const path = credentialsFile();
  let text: string;
  try {
    text = new TextDecoder().decode(readFileSync(path));
  } catch (cause) {
    const { code } = cause as NodeJS.ErrnoException;
    if (code === "ENOENT" || code === "ENOTDIR") return undefined;
    throw new CliError(`Cannot read ${path} (${code}). Mend that, or set VARVE_URL and VARVE_API_KEY.`, { cause });
  }
  const fields: Partial<Record<keyof Credentials, string>> = {};
  for (const [index, line] of text.split(/\r\n?|\n/).entries()) {
    if (/^\s*(#|$)/.test(line)) continue;
    const [name = "", value = ""] = Object.entries(parseEnv(line.trim().replace(/\s*=\s*/, "=")))[0] ?? [];
    const field = Object.entries(FIELDS).find(([known]) => known === name.toLowerCase())?.[1];
    if (!field || (field in fields && fields[field] !== value.trim())) {
      const rule = `one of ${Object.keys(FIELDS).join(", ")}, once each, as in url = "${DEFAULT_URL}"`;
      throw new CliError(
        `Line ${index + 1} of ${path} must set ${rule}. The file is UTF-8. 'varve auth' writes it anew.`,
      );
    }
    fields[field] = value.trim();
  }
  const { url, key, caFile, team } = fields;
  if (!url || !key) throw new CliError(`${path} needs both url and api_key. 'varve auth' writes it anew.`);
  return {
    url: parseUrl(url, `The url in ${path}`),
    key: checkWord(key, `The api_key in ${path}`),
    caFile: caFile || undefined,
    team: team ? checkWord(team, `The team in ${path}`) : undefined,
  };
}

export function writeCredentials(credentials: Credentials): void {
  const lines = Object.entries(FIELDS).flatMap(([name, field]) => {
    const value = credentials[field]?.toString();
    if (value === undefined) return [];
    const quote = /["\\]/.test(value) ? "'" : '"';
    if (value.includes(quote)) throw new CliError(`The ${name} has quotes of both kinds, and cannot be stored.`);
    return `${name} = ${quote}${value}${quote}\n`;
  });
  const [path, draft] = [credentialsFile(), `${credentialsFile()}.${process.pid}`];
  mkdirSync(dirname(path), { recursive: true, mode: 0o700 });
  writeFileSync(draft, lines.join(""), { mode: 0o600, flush: true });
  renameSync(draft, path);
}

/** The environment comes first. A key from a file goes only to the server that the file is for. */
export function findCredentials(): Credentials {
  const { VARVE_URL, VARVE_CA_FILE, VARVE_TEAM, VARVE_DATA_DIR } = process.env;
  const givenUrl = VARVE_URL?.trim() ? parseUrl(VARVE_URL.trim(), "VARVE_URL") : undefined;
  const givenKey = keyFromEnvironment();
  const stored = givenUrl && givenKey ? undefined : readCredentials();
  const url = givenUrl ?? stored?.url ?? new URL(DEFAULT_URL);
  const saved = stored?.url.origin === url.origin ? stored : undefined;
  const key =
    givenKey ?? saved?.key ?? (isLoopback(url) ? storedKey(VARVE_DATA_DIR || DEFAULT_DATA_DIRECTORY) : undefined);
  if (!key) throw new CliError(`There is no key for ${url.origin}. Run 'varve auth', or set VARVE_API_KEY.`);
  const team = VARVE_TEAM ? checkWord(VARVE_TEAM, "VARVE_TEAM") : saved?.team;
  return { url, key, caFile: VARVE_CA_FILE || saved?.caFile, team };
}
