import assert from "node:assert/strict";
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { writeOciLayout } from "@varve/oci-lazy";
import { busybox } from "./support/layers.ts";
import { vmsOf } from "./support/leftovers.ts";

const skip = !process.env.VARVE_FIRECRACKER && "VARVE_FIRECRACKER is not set";
const HOUR_MS = 3600_000;

test("the SDK creates, runs, pauses, resumes and forks on Firecracker, through a crash", { skip }, async () => {
  // Loading them takes long under emulation, which a skipped test should not.
  const [{ Sandbox }, { Runtime }, { TestServer }] = await Promise.all([
    import("e2b"),
    import("@varve/runtime"),
    import("./support/server.ts"),
  ]);
  await using scratch = await mkdtempDisposable(join(tmpdir(), "varve-kvm-"));
  const [image, directory] = [join(scratch.path, "image"), join(scratch.path, "data")];
  await writeOciLayout(image, { layers: [busybox()] });
  {
    // With this as `base`, the server does not build its own.
    await using runtime = await Runtime.open({ dataDirectory: directory, poolSize: 0 });
    await runtime.snapshots.pull({ source: `oci:${image}`, name: "base", cpuCount: 1, memoryMiB: 256 });
  }
  await using server = await TestServer.start({ directory, seeded: false, args: ["--pool-size", "1"] });
  assert.match(server.log, /Guests run in Firecracker 1\.16\.\d+ on KVM, as the CPU has (svm|vmx)/);
  const patient = { ...server.sdk, requestTimeoutMs: HOUR_MS, timeoutMs: HOUR_MS };
  const options = { user: "root", requestTimeoutMs: HOUR_MS, timeoutMs: 0 };

  const sandbox = await Sandbox.create(patient);
  await sandbox.commands.run("echo disk >/note; echo memory >/dev/shm/note; mkfifo /dev/shm/pipe", options);
  assert.ok(vmsOf(directory).every(({ command }) => command.includes("firecracker")));
  await sandbox.pause(patient);
  await sandbox.connect(patient);
  await server.crashAndRestart();

  const waiting = await sandbox.commands.run("cat /dev/shm/pipe", { ...options, background: true });
  const [child] = await sandbox.fork({ ...patient, count: 1 });
  if (child instanceof Error) throw child;
  await sandbox.commands.run("echo still here >/dev/shm/pipe", options);
  assert.equal((await waiting.wait()).stdout, "still here\n");
  for (const each of [sandbox, child]) {
    const read = "sync; echo 3 >/proc/sys/vm/drop_caches; cat /note /dev/shm/note; hostname";
    assert.equal((await each.commands.run(read, options)).stdout, `disk\nmemory\n${each.sandboxId}\n`);
  }
});
