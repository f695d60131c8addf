import { pino } from "pino";
import { afterEach, beforeEach, describe, expect, test, vi } from "vitest";
import { Background } from "../src/async/background.ts";
import { KeyedQueue } from "../src/async/keyed-queue.ts";
import { Capacity } from "../src/density/capacity.ts";
import { LaunchQueue } from "../src/density/launch-queue.ts";
import { Pressure } from "../src/density/pressure.ts";
import { cpuMsOf, privateBytesOf } from "../src/density/process-usage.ts";
import { Journal } from "../src/lifecycle/journal.ts";
import { Quotas } from "../src/lifecycle/quotas.ts";
import { inTurn, type TurnParts } from "../src/lifecycle/turns.ts";
import { SandboxLogs } from "../src/store/logs.ts";

const MIB = 2 ** 20;
const logger = pino({ enabled: false });
let background: Background;
beforeEach(() => {
  background = new Background(logger);
});
afterEach(() => background[Symbol.asyncDispose]());

test("a process's own memory and time are read, and an ended one has none", () => {
  const before = privateBytesOf(process.pid);
  const filled = Buffer.alloc(64 * MIB, 1);
  expect(privateBytesOf(process.pid) - before).toBeGreaterThan(filled.length / 2);
  const { user, system } = process.cpuUsage();
  expect(Math.abs(cpuMsOf(process.pid) - (user + system) / 1000)).toBeLessThan(200);
  expect([privateBytesOf(2 ** 23), cpuMsOf(2 ** 23)]).toEqual([0, 0]);
});

describe("admission", () => {
  const small = (options = {}) => new Capacity(background, { memoryLimitBytes: 1024 * MIB, overcommit: 2, ...options });

  test("starts wait in order for nominal room, and a shelved sandbox goes first", async () => {
    const capacity = small();
    const [first] = await Promise.all([capacity.admit(1024), capacity.admit(1024)]);
    const order: string[] = [];
    const waiting = ["second", "third"].map((name) => capacity.admit(512).then(() => order.push(name)));
    expect(capacity.report()).toMatchObject({ waiting: 2, committedBytes: 2048 * MIB, commitLimitBytes: 2048 * MIB });
    expect(capacity.isTight).toBe(true);
    (await capacity.admit(1024, { urgent: true }))[Symbol.dispose]();
    expect(order).toEqual([]);
    first[Symbol.dispose]();
    first[Symbol.dispose]();
    await Promise.all(waiting);
    expect(order).toEqual(["second", "third"]);
    expect(capacity.report()).toMatchObject({ waiting: 0, committedBytes: 2048 * MIB });
  });

  test("measured memory refuses what the nominal sizes would allow", async () => {
    const capacity = small({ memoryLimitBytes: 100 * MIB, overcommit: 100, admissionWaitMs: 20 });
    const filled = Buffer.alloc(64 * MIB, 1);
    (await capacity.admit(128)).occupy(process.pid);
    await vi.waitFor(() => expect(capacity.availableBytes()).toBeLessThan(100 * MIB - filled.length));
    await expect(capacity.admit(128)).rejects.toMatchObject({
      code: "NODE_FULL",
      message: expect.stringMatching(/MiB of its memory is available\. Try again/),
    });
  });

  test("a burst is not admitted on one reading", async () => {
    const capacity = small({ overcommit: 100, admissionWaitMs: 20 });
    const outcomes = await Promise.allSettled(Array.from({ length: 50 }, () => capacity.admit(128)));
    expect(outcomes.filter(({ status }) => status === "fulfilled")).toHaveLength(19);
  });

  test("a start that can never fit is refused at once, and one that is given up leaves the queue", async () => {
    const capacity = small();
    await expect(capacity.admit(4096)).rejects.toMatchObject({ code: "BAD_REQUEST" });
    await capacity.admit(2048);
    const gone = new AbortController();
    const waiting = capacity.admit(128, { signal: gone.signal });
    gone.abort(new Error("gone"));
    await expect(waiting).rejects.toThrow("gone");
    expect(capacity.report().waiting).toBe(0);
  });
});

test("a launch that stalls holds up no shelved sandbox, and others for only a while", async () => {
  const [patient, hasty] = [new LaunchQueue(1), new LaunchQueue(1, 10)];
  using _stalled = await patient.turn(1000);
  await expect(patient.turn(1)).rejects.toMatchObject({ code: "NODE_FULL" });
  using _shelved = await patient.turn(1, { urgent: true });
  await hasty.turn(1000);
  await expect(hasty.turn(5000)).resolves.toBeDefined();
});

test("requests that were given up do not each wait for room to wake a shelved sandbox", async () => {
  const gone = new AbortController();
  const resume = vi.fn(async () => {
    gone.abort(new Error("gone"));
    throw new Error("full");
  });
  const parts = {
    host: { background, store: { sandboxes: { get: () => ({ standing: { state: "paused" } }) } } },
    transitions: { turns: new KeyedQueue(), residents: { isShelved: () => true }, resume },
  } as unknown as TurnParts;
  const request = () => inTurn(parts, "connect", "a", () => true, gone.signal).catch((error) => error.message);
  expect(await Promise.all([request(), request(), request()])).toEqual(["full", "gone", "gone"]);
});

describe("pressure", () => {
  function node(sizes: Record<string, number>) {
    const state = { availableBytes: 0, sizes, did: [] as string[], stuck: "" };
    const pressure = new Pressure(
      { capacity: { availableBytes: () => state.availableBytes, marginBytes: 100 * MIB }, background, logger },
      {
        consumers: () =>
          Object.keys(sizes).map((id, activeAt) => ({ id, activeAt, privateBytes: () => sizes[id] * MIB })),
        emptyPools: async () => void state.did.push("pools"),
        dropCaches: async (id) => void state.did.push(`drop ${id}`),
        shelve: async (id) => {
          state.did.push(`pause ${id}`);
          if (id === state.stuck) throw new Error("The disk is full.");
          delete sizes[id];
        },
      },
    );
    const at = async (seconds: number, availableMiB: number) => {
      state.availableBytes = availableMiB * MIB;
      await pressure.relieve(1000 * seconds);
      return state.did.splice(0);
    };
    return { state, at };
  }

  test("caches go first, and then only as many of the idlest as it takes", async () => {
    const { at } = node({ idle: 80, busy: 80 });
    expect(await at(0, 100)).toEqual([]);
    expect(await at(1, 40)).toEqual(["pools", "drop idle", "drop busy"]);
    expect(await at(2, 40)).toEqual([]);
    expect(await at(7, 60)).toEqual([]);
    expect(await at(8, 40)).toEqual(["pause idle"]);
  });

  test("close to the end nothing is waited for, and a guest that outgrows the rest is paused too", async () => {
    const idlers = Object.fromEntries(Array.from({ length: 1000 }, (_, index) => [`idle${index}`, 0.01]));
    const { state, at } = node({ ...idlers, hog: 100 });
    await at(0, 90);
    state.sizes.hog = 170;
    const did = await at(0.1, 20);
    expect([did[0], did.at(-1)]).toEqual(["pause idle0", "pause hog"]);
  });

  test("a sandbox that cannot be paused is passed over", async () => {
    const { state, at } = node({ stuck: 90, next: 90 });
    state.stuck = "stuck";
    expect((await at(0, 20)).at(-1)).toBe("pause stuck");
    expect(await at(0.1, 20)).toEqual(["pause next"]);
  });
});

test("a quota counts each team's own sandboxes, until their shares are given back", () => {
  const quotas = new Quotas();
  quotas.quotaOf = (team) => (team === "red" ? { sandboxes: 2, cpuCount: 3, memoryMiB: 1024 } : undefined);
  const first = quotas.take("red", { cpuCount: 2, memoryMiB: 512 });
  quotas.take("blue", { cpuCount: 64, memoryMiB: 4096 });
  expect(() => quotas.take("red", { cpuCount: 2, memoryMiB: 128 })).toThrow("may have 3 CPUs. It has 2");
  expect(() => quotas.take("red", { cpuCount: 1, memoryMiB: 513 })).toThrow("1024 MiB of memory");
  quotas.take("red", { cpuCount: 1, memoryMiB: 128 });
  expect(() => quotas.take("red", { cpuCount: 0, memoryMiB: 0 })).toThrow("2 running sandboxes");
  first[Symbol.dispose]();
  first[Symbol.dispose]();
  expect(() => quotas.take("red", { cpuCount: 3, memoryMiB: 128 })).toThrow("It has 1");
});

test("a console's flood is cut, and its escapes are removed", () => {
  using _time = { [Symbol.dispose]: () => void vi.useRealTimers() };
  vi.useFakeTimers();
  const logger = pino({ enabled: false });
  using logs = new SandboxLogs(":memory:", logger);
  const journal = new Journal(logs, logger);
  const listen = journal.consoleOf("a");
  listen("\x1b[31mred");
  listen(`\x1b[0m\x07 line\r\n${"x".repeat(10_000)}\n${"flood\n".repeat(10_000)}`);
  listen("dropped, ");
  listen("and its end\nthe start of ");
  vi.advanceTimersByTime(1000);
  listen("a late line\n");
  const entries = journal.entries("a");
  const messages = entries.map(({ message }) => message);
  expect(messages.slice(0, 3)).toEqual(["red line", "x".repeat(500), "flood"]);
  expect(messages.slice(99)).toEqual(["flood", expect.stringContaining("are dropped"), "the start of a late line"]);
  expect(new Set(entries.map(({ at }) => at)).size).toBe(102);
});
