// A sandbox does its worst, and its neighbour must not notice. The VMM contract checks the jail itself.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { writeOciLayout } from "@varve/oci-lazy";
import { Sandbox } from "e2b";
import { afterAll, afterEach, beforeAll, beforeEach, expect, test } from "vitest";
import { eventually, sh } from "./support/guests.ts";
import { busybox } from "./support/layers.ts";
import { vmsOf } from "./support/leftovers.ts";
import { TestServer } from "./support/server.ts";

const MiB = 2 ** 20;
const ROOT = { user: "root", timeoutMs: 0 };

/** Takes the agent's own descriptor, since the port can be opened only once. */
const GARBAGE = `
import ctypes, os, random
agent = os.pidfd_open(1)
port = next(fd for fd in os.listdir('/proc/1/fd') if 'vport' in os.readlink('/proc/1/fd/' + fd))
copy = ctypes.CDLL(None).syscall(438, agent, int(port), 0)
os.write(copy, random.Random(1).randbytes(30_000))
open('/dev/shm/sent', 'w')`;

let server: TestServer;
let neighbour: Sandbox;
let villain: Sandbox;
let villainPid: number;

const create = (template = "small"): Promise<Sandbox> =>
  Sandbox.create(template, { ...server.sdk, timeoutMs: 3600_000 });
const statusOf = (pid: number, name: string): number =>
  Number(new RegExp(`^${name}:\\s*(\\d+)`, "m").exec(readFileSync(`/proc/${pid}/status`, "utf8"))?.[1]);
const ownBytes = (pid: number): number => statusOf(pid, "RssAnon") * 1024;

async function expectNeighbourUnharmed(): Promise<void> {
  expect(await sh(neighbour, "echo new >file; sync; cat file /dev/shm/kept")).toBe("new\nkept");
}

beforeAll(async () => {
  // The garbage is aimed at QEMU's port.
  server = await TestServer.start({ args: ["--vmm", "qemu"] });
  await writeOciLayout(join(server.directory, "image"), { layers: [busybox()] });
  await server.varve("pull", `oci:${server.directory}/image`, "--name", "small", "--memory", "160");
  neighbour = await create();
  await sh(neighbour, "echo kept >/dev/shm/kept");
});
beforeEach(async () => {
  const [other] = vmsOf(server.directory);
  villain = await create();
  [villainPid] = vmsOf(server.directory).flatMap(({ pid }) => (pid === other.pid ? [] : [pid]));
});
afterEach(async () => {
  await expectNeighbourUnharmed();
  expect(await villain.kill()).toBe(true);
  await eventually(() => expect(vmsOf(server.directory)).toHaveLength(1));
});
afterAll(() => server[Symbol.asyncDispose]());

test("a fork bomb takes none of the host's processes", async () => {
  const bomb = "b() { [ $1 = 4 ] && echo deep; b $(($1 + 1)) & b $(($1 + 1)) & wait; }; b 0";
  const deep = Promise.withResolvers<void>();
  await villain.commands.run(bomb, { ...ROOT, background: true, onStdout: () => deep.resolve() });
  await deep.promise;
  expect(statusOf(villainPid, "Threads")).toBeLessThan(32);
  expect(vmsOf(server.directory)).toHaveLength(2);
});

test("a memory hog is killed in its guest, and its VM stays within its size and lives on", async () => {
  const hog = villain.commands.run("tail /dev/zero", ROOT);
  await expect(hog).rejects.toThrow(/kill|137|-1/i);
  expect(statusOf(villainPid, "VmHWM") * 1024).toBeGreaterThan(120 * MiB);
  expect(ownBytes(villainPid)).toBeLessThan(260 * MiB);
  expect(await sh(villain, "echo alive")).toBe("alive");
});

test("a full guest disk fails that guest's writes, and it can still be paused and mended", async () => {
  const fill = villain.commands.run("fallocate -l 1024G /big; cat /dev/zero >/rest", ROOT);
  await expect(fill).rejects.toMatchObject({ stderr: expect.stringContaining("cat: write error: No space left") });
  await expectNeighbourUnharmed();
  await villain.pause();
  await villain.connect();
  expect((await villain.commands.run("rm /rest; : >/big; echo room >/big; cat /big", ROOT)).stdout).toBe("room\n");
});

test("floods of output that nobody reads, and on the console, do not pile up in the server", async () => {
  const before = ownBytes(server.pid);
  const flood = "yes >/dev/console & head -c 48M /dev/zero; touch /dev/shm/done; yes";
  await (await villain.commands.run(flood, { ...ROOT, background: true })).disconnect();
  await eventually(async () => expect(await villain.files.exists("/dev/shm/done")).toBe(true));
  expect(ownBytes(server.pid) - before).toBeLessThan(40 * MiB);
});

test("garbage on the agent's channel ends that connection alone, and the next one works", async () => {
  const watching = await neighbour.commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
  await villain.kill();
  villain = await create("base");
  await villain.files.write("/dev/shm/garbage.py", GARBAGE);
  await expect(villain.commands.run("python -S /dev/shm/garbage.py; sleep 999", ROOT)).rejects.toThrow(/agent/);
  await eventually(() => sh(villain, "test -e /dev/shm/sent"));
  await neighbour.commands.sendStdin(watching.pid, "unbroken");
  await eventually(() => expect(watching.stdout).toBe("unbroken"));
});
