import { fstatSync } from "node:fs";
import { closeDescriptor } from "@varve/native";
import * as fc from "fast-check";
import { expect, onTestFinished, test, vi } from "vitest";
import { RangeRecorder } from "../src/daemon/worker/range-recorder.ts";
import { Journal } from "../src/fuse/journal.ts";
import { Opcode, REQUEST_OFFSET } from "../src/fuse/protocol.ts";
import { DEVICES_MAX, TRACE_RANGES_MAX, WAITING_REQUESTS_MAX } from "../src/limits.ts";
import { Arena, DATA_OFFSET, SLOT_BYTES } from "../src/serving/arena.ts";
import { CheckedTarget } from "../src/serving/checked-target.ts";
import { noise } from "./support/io.ts";
import { RamDisk } from "./support/ram-disk.ts";

function arenaFile(): number {
  const fd = Arena.createFile();
  onTestFinished(() => closeDescriptor(fd));
  return fd;
}

/** Puts a write in the inbox, as the kernel does. */
function deliver(journal: Journal, serial: number, unique: number, data: Buffer): void {
  const header = Buffer.alloc(DATA_OFFSET - REQUEST_OFFSET);
  header.writeUInt32LE(header.length + data.length, 0);
  header.writeUInt32LE(Opcode.write, 4);
  header.writeBigUInt64LE(BigInt(unique), 8);
  journal.address(serial);
  journal.inbox.bytes.set(Buffer.concat([header, data]), REQUEST_OFFSET);
}

test.for([
  ["just after it came", 0, [2]],
  ["when it had been parked and the inbox not cleared", 1, [2]],
  ["while it was parked", 2, [2]],
  ["after it was answered", 3, []],
] as const)("a request whose daemon died %s is inherited as often as it needs", ([, steps, uniques]) => {
  const fd = arenaFile();
  const data = noise("write", 5000);
  {
    using arena = new Arena(fd);
    const journal = new Journal(arena);
    deliver(journal, 7, 2, data);
    const slot = steps >= 1 ? journal.park() : 0;
    if (steps >= 2) journal.inbox.clear();
    if (steps >= 3) journal.release(slot);
  }
  // Twice, because the daemon that recovers may die too.
  for (let successor = 0; successor < 2; successor++) {
    using arena = new Arena(fd);
    const { requests } = new Journal(arena, [7]).inherit(7);
    expect([...requests.keys()]).toEqual(uniques);
    for (const slot of requests.values()) {
      expect(data.equals(arena.bytes(slot).subarray(DATA_OFFSET, DATA_OFFSET + data.length))).toBe(true);
      expect(arena.take()).not.toBe(slot);
    }
  }
});

test("what the journal holds of a device that is gone never reaches a new one with its serial", () => {
  const fd = arenaFile();
  using first = new Arena(fd);
  const journal = new Journal(first);
  deliver(journal, 7, 2, noise("write", 512));
  journal.park();
  journal.addOpen(7, 4);
  journal.addOpen(8, 6);
  using second = new Arena(fd);
  new Journal(second, [8]);
  using third = new Arena(fd);
  const last = new Journal(third, [7, 8]);
  expect(last.inherit(7)).toEqual({ requests: new Map(), opens: new Map() });
  expect([...last.inherit(8).opens.keys()]).toEqual([6]);
});

test("however many devices wait, each can have a buffer", () => {
  using arena = new Arena(arenaFile());
  const taken = new Set<number>();
  for (let device = 0; device < DEVICES_MAX; device++) {
    let held = 0;
    for (; arena.admits(held); held++) taken.add(arena.take());
    if (device === 0) expect(held).toBe(WAITING_REQUESTS_MAX);
  }
  expect(taken.size).toBeGreaterThan(DEVICES_MAX);
});

test("idle buffers give their memory back, and one in use keeps its data", () => {
  vi.useFakeTimers();
  onTestFinished(() => void vi.useRealTimers());
  const fd = arenaFile();
  using arena = new Arena(fd);
  const slots = Array.from({ length: 8 }, () => arena.take());
  for (const slot of slots) arena.bytes(slot).fill(1);
  for (const slot of slots.slice(1)) arena.release(slot);
  vi.advanceTimersByTime(4000);
  expect(fstatSync(fd).blocks * 512).toBe(SLOT_BYTES);
  expect(arena.bytes(slots[0]).includes(0)).toBe(false);
});

test("a target that keeps to sectors behaves as a flat buffer at any alignment", async () => {
  const size = 4096;
  const bound = fc.oneof(
    fc.nat(size),
    fc.nat(size / 512).map((sector) => sector * 512),
  );
  const steps = fc.array(fc.tuple(fc.constantFrom("read", "write", "zero"), bound, bound));
  const property = fc.asyncProperty(steps, async (operations) => {
    const disk = new RamDisk(size);
    const target = new CheckedTarget(disk, () => {});
    const model = Buffer.alloc(size);
    for (const [index, [operation, a, b]] of operations.entries()) {
      const [position, length] = [Math.min(a, b), Math.abs(a - b)];
      const buffer = noise(`${index}`, 3 + length);
      if (operation === "read") expect(await target.read(position, length, buffer, 3)).toBe(0);
      else if (operation === "zero") expect(await target.writeZeroes(position, length, false)).toBe(0);
      else expect(await target.write(position, length, buffer, 3, false)).toBe(0);
      if (operation === "zero") buffer.fill(0);
      if (operation !== "read") buffer.copy(model, position, 3);
      expect(buffer.subarray(3).equals(model.subarray(position, position + length))).toBe(true);
      expect(disk.bytes.equals(model)).toBe(true);
    }
  });
  await fc.assert(property, { seed: 1, numRuns: 200 });
});

test("a trace of scattered reads stops growing at its limit", () => {
  const recorder = new RangeRecorder();
  for (let read = 0; read < TRACE_RANGES_MAX + 10; read++) recorder.record(read * 8192 + 5, 10, 2 ** 40);
  expect(recorder.ranges).toHaveLength(TRACE_RANGES_MAX);
  expect(recorder.ranges[1]).toEqual([8192, 4096]);
});
