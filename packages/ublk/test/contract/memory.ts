import assert from "node:assert/strict";
import { constants } from "node:fs";
import { open, truncate } from "node:fs/promises";
import { digest, MiB, noise, readAt, run, writeAt } from "../support/io.ts";
import type { Rig } from "../support/rig.ts";
import type { Runner } from "../support/runner.ts";

const CONTENT = noise("memory", 4 * MiB);

/** Runs Python with the file mapped as `m`, as QEMU opens it: for writing. */
function withMapping(path: string, flags: "MAP_PRIVATE" | "MAP_SHARED", code: string): Promise<string> {
  const prologue = `import hashlib, mmap, os, sys\nm = mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0, mmap.${flags})\n`;
  return run("python3", "-c", prologue + code, path);
}

/** What memory files promise. It rests on the kernel's behaviour, so it runs on the lab's kernel too. */
export function memoryContract({ test }: Runner, rig: Rig): void {
  const attach = async () => {
    const lowers = [await rig.layer(4 * MiB, [0, CONTENT])];
    return rig.attach({ kind: "memory", lowers, upper: undefined, frontEnd: undefined });
  };

  test("memory is mapped privately, and each page is read once for all its users", async () => {
    await using memory = await attach();
    assert.equal(memory.frontEnd, "fuse");
    const readThenScribble = "print(hashlib.sha1(m).hexdigest(), end='')\nm[:] = bytes(len(m))";
    for (let user = 0; user < 2; user++) {
      assert.equal(await withMapping(memory.path, "MAP_PRIVATE", readThenScribble), digest(CONTENT));
    }
    assert.equal((await rig.counts(memory.id)).readBytes, CONTENT.length);
  });

  test("no write, hole punch or truncation changes memory, or even its page cache", async () => {
    await using memory = await attach();
    await readAt(memory.path, 0, CONTENT.length, 0);
    for (const flags of [0, constants.O_DIRECT]) {
      await assert.rejects(writeAt(memory.path, 0, Buffer.alloc(4096), flags), { code: "EPERM" });
    }
    await assert.rejects(run("fallocate", "--punch-hole", "--length=8192", memory.path), /not permitted/);
    await assert.rejects(truncate(memory.path, 0), { code: "EPERM" });
    await assert.rejects(open(memory.path, "w"), { code: "EPERM" });
    assert.equal(digest(await readAt(memory.path, 0, CONTENT.length, 0)), digest(CONTENT));
    assert.equal((await rig.counts(memory.id)).readBytes, CONTENT.length);
  });

  test("preloading reads just its ranges, once, and they are then in the page cache", async () => {
    await using memory = await attach();
    const ranges = [
      [3 * MiB, 5 * MiB],
      [8192, 4096],
      [8192, 4096],
      [9 * MiB, 4096],
    ] as const;
    await rig.daemon.preload(memory.id, ranges);
    await rig.daemon.preload(memory.id, [[0, 4 * MiB]]);
    assert.equal(digest(await readAt(memory.path, 3 * MiB, MiB, 0)), digest(CONTENT.subarray(3 * MiB)));
    assert.equal((await rig.counts(memory.id)).readBytes, MiB + 4096);
  });

  test("a detach ends preloading quietly", async () => {
    const memory = await attach();
    await Promise.all([rig.daemon.preload(memory.id, [[0, 4 * MiB]]), rig.daemon.detach(memory.id)]);
    await rig.daemon.preload(memory.id, [[0, 4 * MiB]]);
    assert.deepEqual(await rig.daemon.list(), []);
  });

  test("what a shared mapping wrote is gone for the next user", async () => {
    await using memory = await attach();
    await withMapping(memory.path, "MAP_SHARED", "m[:8192] = bytes(8192)");
    assert.equal(digest(await readAt(memory.path, 0, CONTENT.length, 0)), digest(CONTENT));
  });

  test("a disk's data is not cached a second time", async () => {
    await using disk = await rig.attach({ size: MiB, frontEnd: "fuse" });
    for (let pass = 0; pass < 2; pass++) await readAt(disk.path, 0, MiB, 0);
    assert.equal((await rig.counts(disk.id)).readBytes, 2 * MiB);
  });
}
