import { randomBytes } from "node:crypto";
import { readFileSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { textOfFile } from "./arguments.ts";
import { CliError } from "./errors.ts";

export const keyFileOf = (dataDirectory: string): string => join(dataDirectory, "api-key");

function checked(text: string | undefined, origin: string): string | undefined {
  const key = text?.trim();
  if (!key || /^[\x21-\x7e]+$/.test(key)) return key || undefined;
  throw new CliError(`${origin} may hold only printable ASCII, with no spaces.`);
}

export const keyFromEnvironment = (): string | undefined => checked(process.env.VARVE_API_KEY, "VARVE_API_KEY");

export function keyFromFile(path: string): string {
  const key = checked(textOfFile("--api-key-file", path), path);
  if (key) return key;
  throw new CliError(`${path} is empty. Write a key into it, or leave --api-key-file out.`);
}

export function storedKey(dataDirectory: string): string | undefined {
  try {
    return readFileSync(keyFileOf(dataDirectory), "utf8").trim() || undefined;
  } catch {
    return undefined;
  }
}

/** Older SDKs accept only keys of this form. */
export function generateKey(dataDirectory: string): string {
  const key = `e2b_${randomBytes(20).toString("hex")}`;
  const draft = `${keyFileOf(dataDirectory)}.new`;
  writeFileSync(draft, `${key}\n`, { mode: 0o600, flush: true });
  renameSync(draft, keyFileOf(dataDirectory));
  return key;
}
