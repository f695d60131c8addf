import { readFileSync, renameSync, writeFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import type { Settings } from "../control/protocol.ts";
import { codeOf, DeviceError, messageOf } from "../errors.ts";
import { parse, settingsSchema } from "./requests.ts";

const DEFAULT_CACHE_BYTES = 20 * 2 ** 30;
const DEFAULT_WORKERS_MAX = 8;

function readStored(path: string): Partial<Settings> {
  try {
    return parse(settingsSchema, JSON.parse(readFileSync(path, "utf8")), "setting");
  } catch (error) {
    if (codeOf(error) === "ENOENT") return {};
    throw new DeviceError("DEVICE_DAEMON_FAILED", `Cannot read ${path} (${messageOf(error)}). Mend or delete it.`);
  }
}

/** The given settings, over the directory's stored ones, over the defaults. `store` keeps the given ones. */
export function loadSettings(directory: string, givenJson: string): Settings & { store(): void } {
  const path = join(directory, "settings.json");
  const stored = readStored(path);
  const chosen = { ...stored, ...parse(settingsSchema, JSON.parse(givenJson), "setting") };
  return {
    cacheBytes: chosen.cacheBytes ?? DEFAULT_CACHE_BYTES,
    workers: chosen.workers ?? Math.min(DEFAULT_WORKERS_MAX, availableParallelism()),
    store(): void {
      if (chosen.cacheBytes === stored.cacheBytes && chosen.workers === stored.workers) return;
      writeFileSync(`${path}.new`, JSON.stringify({ version: 1, ...chosen }), { flush: true });
      renameSync(`${path}.new`, path);
    },
  };
}
