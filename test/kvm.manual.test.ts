// Run it with: npm run test:lab -- test/kvm.manual.test.ts
//
// It is not among the default suites. Starting and ending KVM guests makes the kernel patch its scheduler, and an
// emulated lab with several CPUs sometimes panics on that ("Oops: int3").
import assert from "node:assert/strict";
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { writeOciLayout } from "@varve/oci-lazy";
import { Runtime } from "@varve/runtime";
import { busybox } from "./support/layers.ts";
import { vmsOf } from "./support/leftovers.ts";

test("on KVM, with its disk on ublk, a sandbox keeps its files and memory through a pause and a fork", async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-kvm-"));
  await writeOciLayout(join(directory.path, "image"), { layers: [busybox()] });
  await using runtime = await Runtime.open({ dataDirectory: join(directory.path, "data"), poolSize: 0 });
  const { sandboxes, snapshots } = runtime;
  await using cleanup = new AsyncDisposableStack();
  cleanup.defer(async () => void (await Promise.all(sandboxes.list().map(({ id }) => sandboxes.kill(id)))));
  const sh = async (id: string, command: string) =>
    (await (await sandboxes.enter(id)).run(["/bin/sh", "-c", command])).stdout;

  await snapshots.pull({ source: `oci:${directory.path}/image`, name: "tiny", cpuCount: 1, memoryMiB: 256 });
  const { id } = await sandboxes.create({ template: "tiny", timeoutMs: 3600_000 });
  assert.match(vmsOf(directory.path)[0].command, /-accel kvm .*\/dev\/ublkb\d+/);
  await sh(id, "echo disk >/note; echo memory >/dev/shm/note; busybox sync");
  await sandboxes.pause(id);
  await sandboxes.resume(id, { timeoutMs: 3600_000 });
  const [child] = await sandboxes.fork(id, { count: 1, timeoutMs: 3600_000 });
  if (child.status === "rejected") throw child.reason;
  const read = "echo 3 >/proc/sys/vm/drop_caches; busybox cat /note /dev/shm/note; busybox hostname";
  for (const each of [id, child.value.id]) assert.equal(await sh(each, read), `disk\nmemory\n${each}\n`);
});
