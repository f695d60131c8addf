// Where a server or a gateway listens, and how clients are told of it.
import { isIP, isIPv6 } from "node:net";
import { type Command, InvalidArgumentError } from "commander";
import { integerBetween } from "./arguments.ts";
import { CliError } from "./errors.ts";

export interface ListenFlags {
  readonly port: number;
  readonly host: string;
  readonly domain?: string;
  readonly tlsCert?: string;
  readonly tlsKey?: string;
}

const HOST_NAME = /^[\w-]+(\.[\w-]+)*\.?$/;

export function parseHost(text: string): string {
  if (isIP(text) || HOST_NAME.test(text)) return text;
  throw new InvalidArgumentError("Give an address alone, with no port or brackets, such as 0.0.0.0 or ::.");
}

function parseDomain(text: string): string {
  if (HOST_NAME.test(text.replace(/:\d{1,5}$/, ""))) return text;
  throw new InvalidArgumentError("Give a name with no scheme or *, such as sandboxes.example.com or lab.test:8000.");
}

export function withListenOptions(command: Command): Command {
  return command
    .option("--port <port>", "the port of the API, or 0 for any free one", integerBetween(0, 65_535), 8000)
    .option("--host <address>", "the address to listen on", parseHost, "127.0.0.1")
    .option(
      "--domain <domain>",
      "sandboxes' ports are at PORT-ID.DOMAIN (default: localhost and the port)",
      parseDomain,
    )
    .option("--tls-cert <file>", "speak TLS, with this PEM certificate and chain, for *.DOMAIN")
    .option("--tls-key <file>", "its PEM key");
}

export function tlsFilesOf(flags: Partial<ListenFlags>): { certificate: string; key: string } | undefined {
  const { tlsCert: certificate, tlsKey: key } = flags;
  if (certificate && key) return { certificate, key };
  if (certificate === undefined && key === undefined) return undefined;
  throw new CliError("Give both --tls-cert and --tls-key, or neither.");
}

export const shellQuoted = (text: string): string =>
  /^[\w/.:@%+=-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;

export const originOf = (host: string, port: number, { tls = false } = {}): string =>
  `${tls ? "https" : "http"}://${isIPv6(host) ? `[${host}]` : host}:${port}`;

export const isEveryAddress = (host: string): boolean => ["0.0.0.0", "::"].includes(host);

/** With TLS it is a name that a wildcard certificate covers. */
function urlOf(flags: ListenFlags, port: number): string {
  if (flags.tlsCert) return flags.domain ? `https://api.${flags.domain}` : `https://localhost:${port}`;
  return originOf(isEveryAddress(flags.host) ? "127.0.0.1" : flags.host, port);
}

/** `key` is a shell's expression for the API key, if there is one to give. */
export function printVariables(heading: string, flags: ListenFlags, port: number, key?: string): void {
  const url = shellQuoted(urlOf(flags, port));
  const variables = {
    E2B_API_URL: url,
    E2B_SANDBOX_URL: url,
    E2B_VOLUME_API_URL: url,
    E2B_DOMAIN: shellQuoted(flags.domain ?? `localhost:${port}`),
    ...(key && { E2B_API_KEY: key }),
    VARVE_URL: url,
    ...(key && { VARVE_API_KEY: '"$E2B_API_KEY"' }),
  };
  const lines = Object.entries(variables).map(([name, value]) => `export ${name}=${value}`);
  console.log([`# ${heading} For the E2B SDKs and the varve command:`, ...lines].join("\n"));
}
