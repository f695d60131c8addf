import { readFileSync, renameSync, writeFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { codeOf, messageOf } from "@varve/native/portable";
import { DeviceError } from "../errors.ts";

const FILE_NAME = "settings.json";
/** The cache's own limits. They are checked here, because a daemon that cannot start leaves its devices hanging. */
const CACHE_BYTES_MIN = 2 ** 20;
const CACHE_BYTES_MAX = 2 ** 41;
const DEFAULT_CACHE_BYTES = 20 * 2 ** 30;
const DEFAULT_WORKERS_MAX = 8;
const WORKERS_MAX = 64;

export interface Settings {
  readonly cacheBytes: number;
  readonly workers: number;
}

function checkRange(name: string, value: number | undefined, min: number, max: number): void {
  if (value === undefined || (Number.isInteger(value) && value >= min && value <= max)) return;
  throw new DeviceError("DEVICE_BAD_REQUEST", `${name} must be a whole number from ${min} to ${max}, not ${value}.`);
}

function checked({ cacheBytes, workers }: Partial<Settings>): Partial<Settings> {
  checkRange("The cache's size in bytes", cacheBytes, CACHE_BYTES_MIN, CACHE_BYTES_MAX);
  checkRange("The number of workers", workers, 1, WORKERS_MAX);
  return { cacheBytes, workers };
}

function readStored(directory: string): Partial<Settings> {
  const path = join(directory, FILE_NAME);
  try {
    return checked(JSON.parse(readFileSync(path, "utf8")));
  } catch (error) {
    if (codeOf(error) === "ENOENT") return {};
    throw new DeviceError("DEVICE_DAEMON_FAILED", `Cannot read ${path} (${messageOf(error)}). Mend or delete it.`);
  }
}

/** Keeps the given settings for every later daemon, whichever client starts it. Bad ones change nothing. */
export function storeSettings(directory: string, given: Partial<Settings>): void {
  const stored = readStored(directory);
  const { cacheBytes = stored.cacheBytes, workers = stored.workers } = checked(given);
  if (cacheBytes === stored.cacheBytes && workers === stored.workers) return;
  const draft = join(directory, `${FILE_NAME}.${process.pid}`);
  writeFileSync(draft, JSON.stringify({ version: 1, cacheBytes, workers }), { flush: true });
  renameSync(draft, join(directory, FILE_NAME));
}

export function loadSettings(directory: string): Settings {
  const { cacheBytes = DEFAULT_CACHE_BYTES, workers } = readStored(directory);
  return { cacheBytes, workers: workers ?? Math.min(DEFAULT_WORKERS_MAX, availableParallelism()) };
}
