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
  const passed = Object.fromEntries(outcomes.map((outcome) => [outcome.name, outcome.passed]));
  expect(passed).toEqual({ a: true, b: true, failing: false, killed: false });
});

test("a part that an interruption kept from running has not passed", async () => {
  const lanes = { front: [{ name: "a", command: "true" }], back: [] };
  expect(await runLanes(lanes, () => {}, AbortSignal.abort())).toMatchObject([{ passed: false }]);
});
