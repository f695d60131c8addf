// The one virtual environment of all tests. Set-up runs this file, so that they find it ready.
import { open, readFile, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { lock } from "@varve/native";
import { output, type RunOptions } from "./run.ts";

const REQUIREMENTS = join(import.meta.dirname, "python-requirements.txt");

/** Gives its interpreter. */
async function install(): Promise<string> {
  const directory = join(process.env.VARVE_CACHE_DIR ?? tmpdir(), "python");
  const [python, stamp] = [join(directory, "bin/python"), join(directory, "requirements.txt")];
  await using guard = await open(`${directory}.lock`, "w");
  await lock(guard.fd);
  const wanted = await readFile(REQUIREMENTS, "utf8");
  if ((await readFile(stamp, "utf8").catch(() => "")) === wanted) return python;
  await rm(directory, { recursive: true, force: true });
  await output("/usr/bin/python3", ["-m", "venv", directory]);
  await output(python, ["-m", "pip", "install", "--quiet", "--disable-pip-version-check", "-r", REQUIREMENTS]);
  await writeFile(stamp, wanted);
  return python;
}

/** Gives the trimmed output of a Python that has E2B's SDKs, and must succeed. */
export async function python(args: readonly string[], options?: RunOptions): Promise<string> {
  return output(await install(), args, options);
}

if (import.meta.main) await install();
