import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, test } from "vitest";

test.each([
  ["model", 40],
  ["crashes", 200],
  ["parsers", 300],
  ["addon", 100],
])("%s: %i seeded cases", async (target, runs) => {
  const options = [target, "--seed", "1", "--runs", String(runs)];
  const { stdout } = await promisify(execFile)(process.execPath, [join(import.meta.dirname, "run.ts"), ...options]);
  expect(stdout).toContain(`${target}: ${runs} cases passed`);
});
