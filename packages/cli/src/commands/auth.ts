import { rmSync } from "node:fs";
import { resolve } from "node:path";
import { createInterface } from "node:readline";
import { Writable } from "node:stream";
import type { Command } from "commander";
import { Client } from "../client.ts";
import {
  type Credentials,
  checkWord,
  credentialsFile,
  DEFAULT_URL,
  findCredentials,
  isLoopback,
  parseUrl,
  writeCredentials,
} from "../credentials.ts";
import { CliError } from "../errors.ts";

interface AuthFlags {
  readonly url?: string;
  readonly caFile?: string;
  readonly team?: string;
}

/** Asks on a terminal, and reads lines from anything else. */
class Questions implements Disposable {
  #isSecret = false;
  readonly #lines = createInterface({
    input: process.stdin,
    terminal: process.stdin.isTTY === true,
    historySize: 0,
    output: new Writable({
      write: (chunk, _encoding, done) => {
        if (process.stdin.isTTY && !this.#isSecret) process.stderr.write(chunk);
        done();
      },
    }),
  });
  readonly #answers = this.#lines[Symbol.asyncIterator]();

  async ask(prompt: string, { secret = false } = {}): Promise<string> {
    this.#lines.setPrompt(prompt);
    this.#lines.prompt();
    this.#isSecret = secret;
    const { done, value } = await this.#answers.next();
    if (process.stdin.isTTY && (secret || done)) process.stderr.write("\n");
    if (done) throw new CliError("No key was given, so nothing was saved.");
    return value.trim();
  }

  [Symbol.dispose](): void {
    this.#lines.close();
  }
}

const check = (credentials: Credentials): Promise<unknown> =>
  new Client(credentials).call("GET", "/v2/sandboxes?limit=1");

async function ask(flags: AuthFlags): Promise<Credentials> {
  using questions = new Questions();
  const usual = process.env.VARVE_URL?.trim() || DEFAULT_URL;
  const address = flags.url ?? ((await questions.ask(`Server [${usual}]: `)) || usual);
  if (address.startsWith("e2b_")) throw new CliError("The server's URL comes before the key. Or give it with --url.");
  const url = parseUrl(address, "The server");
  if (url.protocol === "http:" && !isLoopback(url))
    console.error("Warning: over http, others on the way can read the key.");
  const key = checkWord(await questions.ask("API key (not shown): ", { secret: true }), "The key");
  const caFile = flags.caFile ?? process.env.VARVE_CA_FILE;
  return {
    url,
    key,
    caFile: caFile ? resolve(caFile) : undefined,
    team: flags.team && checkWord(flags.team, "--team"),
  };
}

async function logIn(flags: AuthFlags): Promise<void> {
  const credentials = await ask(flags);
  await check(credentials).catch((cause) => {
    if (!(cause instanceof CliError && cause.status === 401)) throw cause;
    const mend = "'varve serve' names the first key at its start, and 'varve key create' makes others";
    throw new CliError(`${credentials.url.origin} does not know this key, so nothing was saved. ${mend}.`, { cause });
  });
  writeCredentials(credentials);
  console.log(`Saved the key for ${credentials.url.origin} in ${credentialsFile()}. Try 'varve start'.`);
  const overriding = ["VARVE_URL", "VARVE_API_KEY"].filter((name) => process.env[name]);
  if (overriding.length > 0) console.error(`While set, ${overriding.join(" and ")} will be used instead.`);
}

export function addAuthCommands(program: Command): void {
  const auth = program
    .command("auth")
    .description("ask for a server's URL and key, check them, and keep them")
    .option("--url <url>", "the server; only the key is then read, from the terminal or a pipe")
    .option("--ca-file <file>", "the certificate of a private authority, or a server's self-signed one")
    .option("--team <name>", "with an admin's key, act as this team")
    .action(logIn);
  auth
    .command("status")
    .description("say which server is in use, and check its key")
    .action(async () => {
      const credentials = findCredentials();
      await check(credentials);
      console.log(`${credentials.url.origin} accepts the key${credentials.team ? `, as ${credentials.team}` : ""}.`);
    });
  auth
    .command("logout")
    .description("forget the kept key")
    .action(() => rmSync(credentialsFile(), { force: true }));
}
