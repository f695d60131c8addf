import { randomBytes } from "node:crypto";
import { readFileSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { CliError } from "./errors.ts";

export const keyFileOf = (dataDirectory: string): string => join(dataDirectory, "api-key");

export function keyFromEnvironment(): string | undefined {
  const key = process.env.VARVE_API_KEY?.trim();
  if (!key || /^[\x21-\x7e]+$/.test(key)) return key || undefined;
  throw new CliError("VARVE_API_KEY may hold only printable ASCII, with no spaces.");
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
