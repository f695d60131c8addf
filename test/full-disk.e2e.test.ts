import { closeSync, openSync, rmSync, writeSync } from "node:fs";
import { mkdir, mkdtempDisposable, readdir, readFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { Sandbox, Volume } from "e2b";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { askKeeper, eventually, sh, startKeeper } from "./support/guests.ts";
import { whyNoMinio } from "./support/minio.ts";
import { output } from "./support/run.ts";
import { TestServer } from "./support/server.ts";
import { mount, unmount } from "./support/volumes.ts";

const cleanup = new AsyncDisposableStack();
let server: TestServer;
let directory: string;
let shared: string;

async function mountSmall(path: string, size: string): Promise<AsyncDisposable> {
  await output("mount", ["-t", "tmpfs", "-o", `size=${size}`, "varve-test", path]);
  return { [Symbol.asyncDispose]: async () => void (await output("umount", ["--lazy", path])) };
}

function fill(place = directory): void {
  const fd = openSync(join(place, "filler"), "a");
  expect(() => {
    for (const block = Buffer.alloc(65_536, 1); ; ) writeSync(fd, block);
  }).toThrow(/ENOSPC/);
  closeSync(fd);
}

const empty = (place = directory): void => rmSync(join(place, "filler"), { force: true });
const create = (volumeMounts = {}) => Sandbox.create({ ...server.sdk, timeoutMs: 900_000, volumeMounts });

beforeAll(async () => {
  const { path } = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-full-")));
  [directory, shared] = [join(path, "data"), join(path, "shared")];
  await Promise.all([mkdir(directory), mkdir(shared)]);
  cleanup.use(await mountSmall(directory, "400m"));
  // rclone comes from the same place as MinIO.
  const args = whyNoMinio() ? [] : ["--workspace", `files=${shared}`];
  server = cleanup.use(await TestServer.start({ directory, args }));
});
afterEach(async () => {
  empty();
  await server.killAll();
  server.log = "";
});
afterAll(() => cleanup.disposeAsync());

test("a capture fails clearly, the sandbox runs on, and its next capture is whole", async () => {
  const sandbox = await create();
  await startKeeper(sandbox);
  await askKeeper(sandbox, "put a 1");
  const earlier = await server.varve("snapshot", "create", sandbox.sandboxId, "--wait");
  await askKeeper(sandbox, "put b 2");
  await sh(sandbox, "echo kept >note; sync; head -c 24M /dev/zero | tr '\\0' x >/dev/shm/ballast");
  fill();
  await expect(sandbox.pause()).rejects.toThrow(/is full\. Free some space/);
  empty();
  expect(await askKeeper(sandbox, "put c 3")).toBe("a=1 b=2 c=3");

  // The guest's own writes wait for space, and do not fail.
  await sh(sandbox, "head -c 24M /dev/shm/ballast >/dev/shm/source");
  fill();
  const writing = sh(sandbox, "dd if=/dev/shm/source of=large bs=1M conv=fsync status=none; cmp large /dev/shm/source");
  await eventually(() => expect(server.log).toMatch(/waits for space/));
  empty();
  await writing;

  await sandbox.pause();
  await sandbox.connect();
  expect(await askKeeper(sandbox)).toBe("a=1 b=2 c=3");
  expect(await sh(sandbox, "sudo sysctl -q vm.drop_caches=3; cmp large /dev/shm/source; cat note")).toBe("kept");
  expect(await askKeeper(await Sandbox.create(earlier, server.sdk))).toBe("a=1");
  await server.killAll();
  await server.varve("gc");
  expect(await readdir(join(directory, "blobs"))).toEqual([]);
});

test("guests that are held for long, with many writes under way, finish them all", async () => {
  const sandboxes = await Promise.all([create(), create()]);
  const writes = "for n in {1..12}; do dd if=/dev/shm/source of=$n bs=64k oflag=direct status=none & done; wait";
  await Promise.all(sandboxes.map((sandbox) => sh(sandbox, "head -c 128k /dev/urandom >/dev/shm/source")));
  fill();
  const writing = sandboxes.map((sandbox) =>
    sh(sandbox, `${writes}; for n in {1..12}; do cmp $n /dev/shm/source; done`),
  );
  await eventually(() => expect(server.log).toMatch(/waits for space/));
  // Several rounds of retries.
  await setTimeout(8000);
  empty();
  expect(await Promise.all(writing)).toEqual(["", ""]);
});

test("a guest that is held while the server waits for its write-back goes on once there is space", async () => {
  const volume = await Volume.create("held", server.sdk);
  const sandbox = await create({ "/data": volume });
  await sh(sandbox, "head -c 4M /dev/zero | tr '\\0' x >/data/unsynced");
  fill();
  const unmounting = unmount(server, sandbox, "/data");
  await eventually(() => expect(server.log).toMatch(/waits for space/));
  empty();
  expect(await unmounting).toBe("ok");
  expect(await mount(server, sandbox, { name: "held", path: "/data" })).toBe("ok");
  expect(await sh(sandbox, "tr -cd x </data/unsynced | wc -c")).toBe(`${4 * 2 ** 20}`);
});

test.for([false, true])("an unmount that cannot seal its volume's writes keeps them (crash: %s)", async (crashes) => {
  const name = `sealed-${crashes}`;
  const sandbox = await create({ "/data": await Volume.create(name, server.sdk) });
  await sh(sandbox, "echo kept >/data/note");
  {
    // Only the server's own writes fail, and not the guest's.
    const scratch = join(directory, "scratch");
    await using _small = await mountSmall(scratch, "64k");
    fill(scratch);
    expect(await unmount(server, sandbox, "/data")).toBe("ok");
    expect((await sandbox.getInfo()).volumeMounts).toEqual([]);
    await eventually(() => expect(server.log).toMatch(/Could not take back volume/));
    if (crashes) await server.signal("SIGKILL");
  }
  if (crashes) await server.launch();
  expect(await mount(server, sandbox, { name, path: "/again" })).toBe("ok");
  expect(await sh(sandbox, "cat /again/note")).toBe("kept");
});

test.skipIf(whyNoMinio())(`a workspace's users wait, and lose nothing ${whyNoMinio() ?? ""}`, async () => {
  const sandbox = await create({ "/work": "files" });
  await sh(sandbox, "echo first >/work/note");
  fill();
  const writing = sh(sandbox, "echo second >>/work/note; cat /work/note");
  await eventually(() => expect(server.log).toMatch(/its guests wait for space/));
  empty();
  expect(await writing).toBe("first\nsecond");
  await eventually(async () => expect(await readFile(join(shared, "note"), "utf8")).toBe("first\nsecond\n"));
});
