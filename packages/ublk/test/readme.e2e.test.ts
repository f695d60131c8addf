import { execFile } from "node:child_process";
import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, test } from "vitest";

test("the README's RAM disk runs, and ends by itself", async () => {
  const cwd = join(import.meta.dirname, "..");
  const [, example] = /```js\n(.*?)```/s.exec(await readFile(join(cwd, "README.md"), "utf8")) ?? [];
  const args = ["--conditions=varve-source", "--input-type=module", "--eval", example];
  const { stdout } = await promisify(execFile)(process.execPath, args, { cwd });
  expect(stdout).toMatch(/^\/\S+ \((ublk|fuse)\) is labelled scratch\n$/);
});
