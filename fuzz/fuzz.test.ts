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

test("a target that dies without a word still names its batch", async () => {
  const dying = `
    import fs from "node:fs";
    import { syncBuiltinESMExports } from "node:module";
    const { writeSync } = fs;
    fs.writeSync = (...values) => {
      const count = writeSync(...values);
      if (String(values[1]).startsWith("--seed 8")) process.kill(process.pid, "SIGKILL");
      return count;
    };
    syncBuiltinESMExports();`;
  const preload = `--import=data:text/javascript,${encodeURIComponent(dying)}`;
  const env = { ...process.env, NODE_OPTIONS: `${process.env.NODE_OPTIONS ?? ""} ${preload}` };
  const args = [join(import.meta.dirname, "run.ts"), "crashes", "--seed", "7", "--runs", "25"];
  await expect(promisify(execFile)(process.execPath, args, { env })).rejects.toMatchObject({
    code: 1,
    stderr: expect.stringContaining("ended with SIGKILL. Replay it: npm run fuzz -- crashes --seed 8 --runs 5"),
  });
});
