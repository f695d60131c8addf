import { matchesGlob } from "node:path/posix";
import { z } from "zod";
import { badConfig, type Sources } from "./sources.ts";

export interface Login {
  readonly username: string;
  readonly password: string;
}

const DOCKER_HUB = /^(index\.|registry-1\.)?docker\.io$/;
const entriesSchema = z.record(
  z.string(),
  z.object({ username: z.string(), password: z.string(), auth: z.string() }).partial(),
);

function split(place: string): { host: string; path: string } {
  const [host, ...parts] = place.split("/");
  return { host: DOCKER_HUB.test(host) ? "docker.io" : host, path: parts.map((part) => `${part}/`).join("") };
}

/** Whether a key of a Docker configuration, such as `*.example.com/team`, covers an image. */
export function covers(key: string, image: string): boolean {
  const name = image.replace(/@.*/, "").replace(/:[^/]*$/, "");
  const hasHost = /^([^/]*[.:][^/]*|localhost)\//.test(name);
  const wanted = split(hasHost ? name : `docker.io/${name.includes("/") ? "" : "library/"}${name}`);
  const given = split(key.replace(/^https?:\/\//, "").replace(/(\/v[12])?\/?$/, ""));
  const [labels, patterns] = [wanted.host.split("."), given.host.split(".")];
  const fits = (pattern: string, label: string): boolean =>
    pattern === label || (/^[\w-]*\*[\w:-]*$/.test(pattern) && matchesGlob(label, pattern));
  return (
    labels.length === patterns.length &&
    patterns.every((pattern, index) => fits(pattern, labels[index])) &&
    wanted.path.startsWith(given.path)
  );
}

function parse(name: string, content: ReadonlyMap<string, Buffer>): z.infer<typeof entriesSchema> {
  const [current, legacy] = [content.get(".dockerconfigjson"), content.get(".dockercfg")];
  try {
    return entriesSchema.parse(current ? JSON.parse(`${current}`).auths : JSON.parse(`${legacy}`));
  } catch {
    // The parser's own words would quote the secret.
    throw badConfig(`The Secret "${name}" holds no logins. Make it with 'kubectl create secret docker-registry'.`);
  }
}

/** The logins that the Secrets have for an image, the most specific first. As for a pod, a missing Secret is skipped. */
export async function loginsFor(sources: Sources, secrets: readonly string[], image: string): Promise<Login[]> {
  const found: { key: string; login: Login }[] = [];
  for (const name of secrets) {
    const content = await sources.entries("Secret", { name, optional: true });
    if (content.size === 0) continue;
    for (const [key, { auth, username = "", password = "" }] of Object.entries(parse(name, content))) {
      const [user, ...rest] = auth ? Buffer.from(auth, "base64").toString().split(":") : [username, password];
      if (covers(key, image)) found.push({ key, login: { username: user, password: rest.join(":") } });
    }
  }
  return found.sort((a, b) => b.key.length - a.key.length).map(({ login }) => login);
}
