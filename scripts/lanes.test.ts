import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, test } from "vitest";
import { runLanes } from "./lanes.ts";

test("the lanes overlap, their output does not mix, and every failure is reported", async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-lanes-"));
  const meet = (own: string, other: string): string =>
    `cd ${directory.path}; echo ${own} 1; touch ${own}; until [ -e ${other} ]; do sleep 0.01; done; echo ${own} 2`;
  const front = [
    { name: "a", command: meet("a", "b") },
    { name: "killed", command: "kill -9 $$" },
  ];
  const back = [
    { name: "failing", command: "exit 3" },
    { name: "b", command: meet("b", "a") },
  ];
  let output = "";
  const outcomes = await runLanes({ front, back }, (text) => {
    output += text;
  });
  expect(output).toMatch(/\na 1\na 2\n.*\nb 1\nb 2\n/s);
  const results = Object.fromEntries(outcomes.map(({ name, result }) => [name, result]));
  expect(results).toEqual({ a: "ok", b: "ok", failing: "FAILED", killed: "FAILED" });
});

test("a part that an interruption kept from running has not passed", async () => {
  const lanes = { front: [{ name: "a", command: "true" }], back: [] };
  expect(await runLanes(lanes, () => {}, { signal: AbortSignal.abort() })).toMatchObject([{ result: "FAILED" }]);
});

test.each([
  ["no deadline", undefined, ["FAILED", "FAILED", "FAILED"]],
  ["an hour", Date.now() + 3600_000, ["SKIPPED", "FAILED", "FAILED"]],
  ["no time left", 0, ["SKIPPED", "SKIPPED", "FAILED"]],
])("with %s, only a part that says it needs longer is skipped", async (_, deadline, results) => {
  const front = [7200, 60, undefined].map((needsSeconds) => ({ name: "part", command: "false", needsSeconds }));
  const outcomes = await runLanes({ front, back: [] }, () => {}, { deadline });
  expect(outcomes.map(({ result }) => result)).toEqual(results);
});
