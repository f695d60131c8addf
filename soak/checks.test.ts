import { CommandExitError } from "e2b";
import { expect, test, vi } from "vitest";
import { assertBytes, bytesOf } from "./contents.ts";
import { excuseFor, type Fault } from "./excuses.ts";
import { Faults } from "./faults.ts";
import { privateMiB, SAMPLES_MIN, trendOf } from "./memory.ts";
import { Random } from "./random.ts";
import type { World } from "./world.ts";

const FAULTS: Fault[] = ["server kill", "daemon kill", "registry outage", "full disk"];

test.for<[Error, Fault | undefined]>([
  [new TypeError("fetch failed", { cause: Object.assign(new Error("read"), { code: "ECONNRESET" }) }), "server kill"],
  [new Error("507: The disk that holds /data is full. Free some space, as with 'varve gc'."), "full disk"],
  [Object.assign(new Error("422: Cannot reach it."), { code: "IMAGE_REGISTRY" }), "registry outage"],
  [new Error("500: The server met a fault of its own."), undefined],
  [new Error("500: ENOSPC: no space left on device"), undefined],
  [new Error("404: Sandbox not found"), undefined],
  [new CommandExitError({ exitCode: 1, stdout: "", stderr: "terminated" }), undefined],
])("%s is allowed by one fault at most, and only while that lasts", ([error, fault]) => {
  expect(FAULTS.filter((one) => excuseFor(error, [one]))).toEqual(fault ? [fault] : []);
  expect(excuseFor(error, [])).toBeUndefined();
});

test("a deadline counts the time between faults, however many there are", () => {
  using _time = { [Symbol.dispose]: () => void vi.useRealTimers() };
  vi.useFakeTimers();
  vi.advanceTimersByTime(100);
  const faults = new Faults({} as World, new Random("1"));
  for (const [startedAt, endedAt] of [
    [0, 5],
    [8, 20],
    [50, 60],
    [90, Number.POSITIVE_INFINITY],
  ]) {
    faults.windows.push({ fault: "full disk", over: Promise.resolve(), startedAt, endedAt });
  }
  expect(faults.quietMsSince(10)).toBe(60);
});

test("one wrong bit is found", () => {
  const bytes = bytesOf(12_345);
  assertBytes(bytes, 12_345, "file");
  bytes[1000] ^= 1;
  expect(() => assertBytes(bytes, 12_345, "file")).toThrow(/file: 12346 bytes/);
});

test("memory that grows is told from garbage, from warming up, and from too short a run", () => {
  const verdictOf = (mebibytesAt: (second: number) => number, length = 900): string =>
    trendOf(Array.from({ length }, (_, second) => mebibytesAt(second))).verdict;
  const garbage = (second: number): number => 100 + 2 * (second % 60);
  expect(verdictOf(garbage)).toBe("flat");
  expect(verdictOf((second) => garbage(second) + Math.min(second, 200))).toBe("flat");
  expect(verdictOf((second) => garbage(second) + second / 10)).toBe("grows");
  expect(verdictOf(garbage, SAMPLES_MIN - 1)).toBe("too short to judge");
});

test("what a process keeps shows in its samples", () => {
  const before = privateMiB(process.pid);
  const kept = Buffer.alloc(128 * 2 ** 20, 1);
  expect(privateMiB(process.pid) - before).toBeGreaterThan(kept.length / 2 ** 21);
});

test("a seed repeats its choices, and a deck deals every card before any comes again", () => {
  const dealt = (seed: string): string[] =>
    new Random(seed)
      .deal([..."abcdefgh"])
      .take(8)
      .toArray();
  expect(dealt("one")).toEqual(dealt("one"));
  expect(dealt("one")).not.toEqual(dealt("two"));
  expect(dealt("one").sort().join("")).toBe("abcdefgh");
});
