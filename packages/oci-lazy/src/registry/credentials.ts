import { execFile } from "node:child_process";
import { readFile } from "node:fs/promises";
import { codeOf, ifExists } from "@varve/native/portable";
import { z } from "zod";
import { ImageError, quoted } from "../errors.ts";
import { canonicalRegistry, DOCKER_HUB } from "../reference.ts";

/** A password, or a refresh token that only a token server takes. */
export type Credentials = { username: string; password: string } | { identityToken: string };

const HELPER_TIMEOUT_MS = 30_000;
/** The name under which Docker has always filed Docker Hub's login. */
const DOCKER_HUB_KEY = `https://index.${DOCKER_HUB}/v1/`;

const text = z.string().nullish();
const entrySchema = z.object({ auth: text, username: text, password: text, identitytoken: text });
const authFileSchema = z.object({
  auths: z.record(z.string(), entrySchema).nullish(),
  credHelpers: z.record(z.string(), z.string()).nullish(),
  credsStore: text,
});
const helperAnswerSchema = z.object({ Username: z.string(), Secret: z.string() });

/** Looks a login up in a file like Docker's `config.json`, afresh each time, because logins are rotated. */
export async function findCredentials(
  authFile: string,
  registry: string,
  repository: string,
): Promise<Credentials | undefined> {
  const content = (await ifExists(readFile(authFile, "utf8")))?.trim();
  if (!content) return undefined;
  const file = parseSecret(authFileSchema, content, `The auth file ${authFile} is not a valid Docker config.json.`);
  const helper = bestMatch(file.credHelpers, registry, repository) ?? file.credsStore;
  const entry = bestMatch(file.auths, registry, repository);
  const stored = entry && fromEntry(entry);
  if (!helper) return stored;
  return (await askHelper(helper, registry === DOCKER_HUB ? DOCKER_HUB_KEY : registry)) ?? stored;
}

/** Docker's keys are hosts or URLs. Podman's may add a namespace, and then the longest wins. */
function bestMatch<T>(
  table: Record<string, T> | null | undefined,
  registry: string,
  repository: string,
): T | undefined {
  let best: { value: T; rank: number } | undefined;
  for (const [key, value] of Object.entries(table ?? {})) {
    const isUrl = /^https?:\/\//.test(key);
    const [host, ...path] = key.replace(/^https?:\/\//, "").split("/");
    const namespace = isUrl ? "" : path.filter(Boolean).join("/");
    if (canonicalRegistry(host) !== registry || (namespace && !`${repository}/`.startsWith(`${namespace}/`))) continue;
    const rank = isUrl ? -1 : namespace.length;
    if (!best || rank > best.rank) best = { value, rank };
  }
  return best?.value;
}

function fromEntry(entry: z.infer<typeof entrySchema>): Credentials | undefined {
  if (entry.identitytoken) return { identityToken: entry.identitytoken };
  if (!entry.auth) return entry.username ? { username: entry.username, password: entry.password ?? "" } : undefined;
  const [username, ...password] = Buffer.from(entry.auth, "base64").toString().split(":");
  return { username, password: password.join(":") };
}

function askHelper(name: string, server: string): Promise<Credentials | undefined> {
  const program = `docker-credential-${name}`;
  const failure = (what: string): ImageError =>
    new ImageError("IMAGE_LOCAL", `The credential helper ${quoted(program)} ${what}.`);
  if (!/^[\w.-]+$/.test(name)) throw failure("has an invalid name");
  return new Promise<string | undefined>((resolve, reject) => {
    const child = execFile(program, ["get"], { timeout: HELPER_TIMEOUT_MS }, (error, stdout, stderr) => {
      if (!error) resolve(stdout);
      else if (codeOf(error) === "ENOENT") reject(failure("is named in the auth file, but is not on the PATH"));
      else if (/credentials not found/i.test(stdout + stderr)) resolve(undefined);
      else if (error.killed) reject(failure(`gave no answer in ${HELPER_TIMEOUT_MS / 1000} s`));
      // Helpers report errors on standard output, where a half-written answer could hold the secret.
      else reject(failure(`failed: ${quoted((stderr || (stdout.includes("{") ? "" : stdout)).trim())}`));
    });
    child.stdin?.on("error", () => {}).end(server);
  }).then((answer) => {
    if (answer === undefined) return undefined;
    const { Username, Secret } = parseSecret(helperAnswerSchema, answer, failure("gave an invalid answer").message);
    if (Secret === "") return undefined;
    return Username === "<token>" ? { identityToken: Secret } : { username: Username, password: Secret };
  });
}

/** A parser's own message would quote the text. */
function parseSecret<T>(schema: z.ZodType<T>, json: string, complaint: string): T {
  try {
    return schema.parse(JSON.parse(json));
  } catch {
    throw new ImageError("IMAGE_LOCAL", complaint);
  }
}
