import { once } from "node:events";
import { closeSync, existsSync, openSync } from "node:fs";
import { readFile, rename, stat, writeFile } from "node:fs/promises";
import { connect } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { type AttachRequest, BlockDaemon, serveDevice } from "../src/index.ts";
import { MiB, mount, noise, readAt, run, sync, writeAt } from "./support/io.ts";
import { RamDisk } from "./support/ram-disk.ts";
import { Rig } from "./support/rig.ts";

let rig: Rig;
beforeAll(async () => {
  rig = await Rig.start("fuse");
});
afterAll(() => rig[Symbol.asyncDispose]());

/** A client that sends whatever it is given. */
async function rawClient(): Promise<Disposable & { ask(line: string | object): Promise<Record<string, unknown>> }> {
  const fd = openSync(rig.directory, "r");
  const socket = connect(`/proc/self/fd/${fd}/control.sock`);
  await once(socket, "connect");
  closeSync(fd);
  const lines = createInterface({ input: socket })[Symbol.asyncIterator]();
  return {
    async ask(line) {
      socket.write(`${typeof line === "string" ? line : JSON.stringify({ call: 1, version: 1, ...line })}\n`);
      return JSON.parse(String((await lines.next()).value));
    },
    [Symbol.dispose]: () => void socket.destroy(),
  };
}

describe("the socket", () => {
  test("is root's alone", async () => {
    expect((await stat(rig.directory)).mode & 0o777).toBe(0o700);
    expect((await stat(join(rig.directory, "control.sock"))).mode & 0o777).toBe(0o600);
  });

  test.for([
    ["text that is not JSON", '{"call":7,"password":"hunter2', 7, "DEVICE_BAD_REQUEST"],
    ["an empty line", "", null, "DEVICE_BAD_REQUEST"],
    ["JSON that is no request", "[1]", null, "DEVICE_BAD_REQUEST"],
    ["deep nesting", `{"call":7,"params":${"[".repeat(200_000)}`, 7, "DEVICE_BAD_REQUEST"],
    ["an unknown method", { method: "constructor", params: {} }, 1, "DEVICE_BAD_REQUEST"],
    ["wrong parameters", { method: "detach", params: { id: 5 } }, 1, "DEVICE_BAD_REQUEST"],
    [
      "an id that is a path",
      { method: "attach", params: { id: "../x", kind: "disk", lowers: [] } },
      1,
      "DEVICE_BAD_REQUEST",
    ],
    ["another version", { version: 2, method: "list", params: {} }, 1, "DEVICE_VERSION"],
    ["an oversized message", `{"call":7,"params":"${"x".repeat(17 * MiB)}"}`, 7, "DEVICE_LIMIT"],
  ] as const)("fails %s, and serves the next request", async ([, line, call, code]) => {
    using client = await rawClient();
    const reply = await client.ask(line);
    expect(reply).toMatchObject({ call, error: { code } });
    expect(JSON.stringify(reply)).not.toContain("hunter2");
    expect(await client.ask({ method: "list", params: {} })).toEqual({ call: 1, result: [] });
  });

  test("says hello to a client of any version", async () => {
    using client = await rawClient();
    expect(await client.ask({ version: 99, method: "hello", params: {} })).toMatchObject({ result: { version: 1 } });
  });

  test("does a repeated attach or snapshot once", async () => {
    using client = await rawClient();
    const attach = {
      method: "attach",
      params: { id: "a", kind: "disk", lowers: [], size: MiB, upper: rig.path("upper") },
    };
    const first = await client.ask(attach);
    expect(await client.ask(attach)).toEqual(first);
    const [{ path }] = await rig.daemon.list();
    await writeAt(path, 0, noise("data", 512));
    const snapshot = { method: "snapshot", params: { id: "a", path: rig.path("snapshot"), operation: "once" } };
    const sealed = await client.ask(snapshot);
    expect(sealed).toMatchObject({ result: { empty: false, lowers: [{ path: snapshot.params.path }] } });
    await rig.killDaemon();
    await rig.daemon.list();
    using again = await rawClient();
    expect(await again.ask(snapshot)).toEqual(sealed);
    await rig.daemon.detach("a");
  });
});

describe("a bad request leaves nothing behind", () => {
  const missing = { type: "file", path: "/nonexistent/layer" } as const;
  test.for<[string, Partial<AttachRequest>, RegExp]>([
    ["no size", {}, /needs a size/],
    ["a size that is not whole sectors", { size: 1000 }, /size/],
    ["writable memory", { kind: "memory", size: MiB }, /read-only/],
    ["a missing layer", { lowers: [missing] }, /\/nonexistent\/layer/],
    ["too many layers", { lowers: Array(256).fill(missing) }, /255/],
    ["an upper that cannot be made", { size: MiB, upper: "/dev/null/upper" }, /\/dev\/null/],
    ["a NUL in a path", { size: MiB, upper: "/tmp/a\0b" }, /absolute path/],
  ])("%s", async ([, request, message]) => {
    await expect(rig.attach(request)).rejects.toMatchObject({
      name: "DeviceError",
      message: expect.stringMatching(message),
    });
    expect(await rig.daemon.list()).toEqual([]);
    expect(await rig.mounts()).toEqual([]);
  });

  test("a file that is no layer, a device as a layer, or an upper in use", async () => {
    const path = rig.path("text");
    await writeFile(path, "not a layer".repeat(1000));
    await expect(rig.attach({ lowers: [{ type: "file", path }] })).rejects.toMatchObject({ code: "OVERLAYBD_CORRUPT" });
    await using disk = await rig.attach({ size: MiB });
    await expect(rig.attach({ lowers: [{ type: "file", path: disk.path }] })).rejects.toThrow(/not a layer/);
    await expect(rig.attach({ size: MiB, upper: disk.upper })).rejects.toMatchObject({ code: "OVERLAYBD_BUSY" });
    expect(await rig.mounts()).toHaveLength(1);
  });

  test("an unknown device", async () => {
    const { daemon } = rig;
    const calls = [
      () => daemon.detach("none"),
      () => daemon.flush("none"),
      () => daemon.grow("none", MiB),
      () => daemon.snapshot("none", { path: rig.path("snapshot") }),
      () => daemon.deferFlushes("none", true),
      () => daemon.finishTrace("none"),
    ];
    for (const call of calls) await expect(call()).rejects.toMatchObject({ code: "DEVICE_NOT_FOUND" });
  });

  test.skipIf(existsSync("/dev/ublk-control"))("ublk on a host that has none, where FUSE is the default", async () => {
    await expect(rig.attach({ size: MiB, frontEnd: "ublk" })).rejects.toMatchObject({ code: "DEVICE_UNSUPPORTED" });
    await using disk = await rig.attach({ size: MiB, frontEnd: undefined });
    expect(disk.frontEnd).toBe("fuse");
  });
});

test("a damaged layer fails the read, and the statistics name it", async () => {
  const layer = await rig.layer(4 * MiB, [0, noise("data", 4 * MiB)]);
  const bytes = await readFile(layer.path);
  bytes[2 * MiB] ^= 1;
  await writeFile(layer.path, bytes);
  await using disk = await rig.attach({ lowers: [layer] });
  await expect(readFile(disk.path)).rejects.toMatchObject({ code: "EIO" });
  expect((await rig.counts(disk.id)).lastError).toContain(layer.path);
  expect(await readAt(disk.path, 0, 512)).toEqual(noise("data", 512));
});

test("a layer is open once for all its stacks, and a new file at its path is not taken for it", async () => {
  const base = await rig.layer(MiB, [0, noise("base", 512)]);
  const top = await rig.layer(MiB, [512, noise("top", 512)]);
  const before = (await rig.daemon.statistics()).openLayers;
  await using _plain = await rig.attach({ lowers: [base] });
  await using _stacked = await rig.attach({ lowers: [base, top] });
  await using old = await rig.attach({ lowers: [base], upper: undefined });
  expect((await rig.daemon.statistics()).openLayers).toBeLessThanOrEqual(before + 2);
  await rename(top.path, base.path);
  await using fresh = await rig.attach({ lowers: [base], upper: undefined });
  expect(await readAt(old.path, 0, 512)).toEqual(noise("base", 512));
  expect(await readAt(fresh.path, 0, 512)).toEqual(Buffer.alloc(512));
});

test("deferring flushes ends with the client that asked", async () => {
  const below = new RamDisk(16 * MiB);
  await using device = await serveDevice(below);
  await run("mke2fs", "-q", "-t", "ext4", device.path);
  const directory = rig.path("below");
  await using _mounted = await mount(directory, "-o", "commit=600", device.path);
  await using disk = await rig.attach({ size: MiB, upper: join(directory, "upper") });
  const bytes = noise("owed", 4096);
  {
    await using client = await BlockDaemon.start({ directory: rig.directory });
    await client.deferFlushes(disk.id, true);
    await writeAt(disk.path, 0, bytes);
    await sync(disk.path);
    expect(below.bytes.includes(bytes)).toBe(false);
  }
  await rig.daemon.statistics();
  await rig.daemon.statistics();
  await sync(disk.path);
  expect(below.bytes.includes(bytes)).toBe(true);
});
