import { parseTrace } from "@varve/overlaybd";
import { afterAll, beforeAll, expect, test } from "vitest";
import { digest, KiB, MiB, noise, readAt, until } from "./support/io.ts";
import { StallingRegistry } from "./support/registry.ts";
import { Rig } from "./support/rig.ts";

const SIZE = 32 * MiB;
const CONTENT = noise("remote", SIZE);
const READS = [
  [20 * MiB, 8 * KiB],
  [5 * MiB, 4 * KiB],
] as const;

let rig: Rig;
let path: string;
beforeAll(async () => {
  rig = await Rig.start("fuse");
  path = (await rig.layer(SIZE, [0, CONTENT])).path;
});
afterAll(() => rig[Symbol.asyncDispose]());

async function recordTrace() {
  await using disk = await rig.attach({ lowers: [{ type: "file", path }], trace: true });
  await readAt(disk.path, 20 * MiB, 4 * KiB);
  for (const [position, length] of [...READS, ...READS]) await readAt(disk.path, position, length);
  const trace = await rig.daemon.finishTrace(disk.id);
  await expect(rig.daemon.finishTrace(disk.id)).rejects.toMatchObject({ code: "DEVICE_BAD_REQUEST" });
  return trace;
}

test("a trace gives the ranges in the order of their first reading, and overlaybd's records", async () => {
  const { trace, ranges } = await recordTrace();
  expect(ranges).toEqual(READS);
  expect(parseTrace(trace)[0]).toMatchObject({ layer: 0, length: 8 * KiB });
});

test.for(["trace", "ranges"] as const)("warming by %s fetches what was read, and little else", async (form) => {
  await using registry = new StallingRegistry();
  const lowers = [await registry.serve(path)];
  await rig.daemon.warm({ lowers, [form]: (await recordTrace())[form] });
  await using disk = await rig.attach({ lowers });
  expect(registry.sentBytes).toBeLessThan(SIZE / 4);
  registry.stall();
  for (const [position, length] of READS) {
    expect(await readAt(disk.path, position, length)).toEqual(CONTENT.subarray(position, position + length));
  }
});

test("warming with neither fetches everything", async () => {
  await using registry = new StallingRegistry();
  const lowers = [await registry.serve(path)];
  await rig.daemon.warm({ lowers });
  registry.stall();
  await using disk = await rig.attach({ lowers });
  expect(digest(await readAt(disk.path, 0, SIZE))).toBe(digest(CONTENT));
});

test("warming for an attachment ends with its detach", async () => {
  await using registry = new StallingRegistry();
  const lowers = [await registry.serve(path)];
  const disk = await rig.attach({ lowers });
  registry.stall();
  const warming = rig.daemon.warm({ lowers, ranges: [[0, 2 * SIZE]], attachment: disk.id });
  await until(() => registry.heldRequests > 0);
  await rig.daemon.detach(disk.id);
  await expect(warming).resolves.toBeUndefined();
});
