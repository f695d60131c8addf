import assert from "node:assert/strict";
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { ublkAgainstLoop } from "../bench/devices/ublk-reads.ts";

test("the benchmark ublk-read-4k runs at a small size", async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-bench-"));
  await using cleanup = new AsyncDisposableStack();
  const contest = await ublkAgainstLoop({ directory: directory.path, cleanup, small: true });
  assert.ok((await contest.value()) > 0);
  assert.ok((await contest.baseline()) > 0);
});
