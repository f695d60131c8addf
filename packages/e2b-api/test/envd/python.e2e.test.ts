import { existsSync } from "node:fs";
import { rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, test } from "vitest";
import { output } from "../../../../test/support/run.ts";
import { TestServer } from "../../../../test/support/server.ts";

const SDK_VERSION = "2.68.0";

/** Gives its interpreter. The environment is kept for the next run. */
async function installSdk(): Promise<string> {
  const directory = join(process.env.VARVE_CACHE_DIR ?? tmpdir(), `python-e2b-${SDK_VERSION}`);
  const [python, stamp] = [join(directory, "bin/python"), join(directory, "complete")];
  if (existsSync(stamp)) return python;
  await rm(directory, { recursive: true, force: true });
  await output("/usr/bin/python3", ["-m", "venv", directory]);
  await output(python, ["-m", "pip", "install", "--quiet", `e2b==${SDK_VERSION}`]);
  await writeFile(stamp, "");
  return python;
}

test("the Python SDK works, both synchronously and with asyncio", { timeout: 600_000 }, async () => {
  const python = await installSdk();
  await using server = await TestServer.start();
  expect(await output(python, [join(import.meta.dirname, "sdk_check.py")], { env: server.env })).toBe("both passed");
});
