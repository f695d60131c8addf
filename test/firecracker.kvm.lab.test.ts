import assert from "node:assert/strict";
import { hash, randomBytes } from "node:crypto";
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { writeOciLayout } from "@varve/oci-lazy";
import type { Sandbox } from "e2b";
import { busybox } from "./support/layers.ts";
import { vmsOf } from "./support/leftovers.ts";

const skip = !process.env.VARVE_FIRECRACKER && "VARVE_FIRECRACKER is not set";
const HOUR_MS = 3600_000;
const PATIENT = { requestTimeoutMs: HOUR_MS, timeoutMs: HOUR_MS };
const AS_ROOT = { user: "root", requestTimeoutMs: HOUR_MS, timeoutMs: 0 };

const sh = async (sandbox: Sandbox, command: string): Promise<string> =>
  (await sandbox.commands.run(command, AS_ROOT)).stdout;

async function forkOf(sandbox: Sandbox): Promise<Sandbox> {
  const [child] = await sandbox.fork({ ...PATIENT, count: 1 });
  if (child instanceof Error) throw child;
  return child;
}

/** Gives a data directory with BusyBox as `base`, so that the server does not build its own. */
async function withSmallBase(scratch: string, cpuCount: number): Promise<string> {
  // Here and below: loading takes long under emulation, which a skipped test should not.
  const { Runtime } = await import("@varve/runtime");
  const [image, directory] = [join(scratch, "image"), join(scratch, "data")];
  await writeOciLayout(image, { layers: [busybox()] });
  await using runtime = await Runtime.open({ dataDirectory: directory, poolSize: 0 });
  await runtime.snapshots.pull({ source: `oci:${image}`, name: "base", cpuCount, memoryMiB: 256 });
  return directory;
}

test("the SDK creates, runs, pauses, resumes and forks on Firecracker, through a crash", { skip }, async () => {
  const [{ Sandbox }, { TestServer }] = await Promise.all([import("e2b"), import("./support/server.ts")]);
  await using scratch = await mkdtempDisposable(join(tmpdir(), "varve-kvm-"));
  const directory = await withSmallBase(scratch.path, 1);
  await using server = await TestServer.start({ directory, seeded: false, args: ["--pool-size", "1"] });
  assert.match(server.log, /Guests run in Firecracker 1\.16\.\d+ on KVM, as the CPU has (svm|vmx)/);
  const patient = { ...server.sdk, ...PATIENT };

  const sandbox = await Sandbox.create(patient);
  await sh(sandbox, "echo disk >/note; echo memory >/dev/shm/note; mkfifo /dev/shm/pipe");
  assert.ok(vmsOf(directory).every(({ command }) => command.includes("firecracker")));
  await sandbox.pause(patient);
  await sandbox.connect(patient);
  await server.crashAndRestart();

  const waiting = await sandbox.commands.run("cat /dev/shm/pipe", { ...AS_ROOT, background: true });
  const child = await forkOf(sandbox);
  await sh(sandbox, "echo still here >/dev/shm/pipe");
  assert.equal((await waiting.wait()).stdout, "still here\n");
  for (const each of [sandbox, child]) {
    const read = "sync; echo 3 >/proc/sys/vm/drop_caches; cat /note /dev/shm/note; hostname";
    assert.equal(await sh(each, read), `disk\nmemory\n${each.sandboxId}\n`);
  }
});

test("on Firecracker, two CPUs, the network and a volume last through a pause and a fork", { skip }, async () => {
  const [{ ALL_TRAFFIC, Sandbox, Volume }, { TestNetwork, OUTSIDE }] = await Promise.all([
    import("e2b"),
    import("./support/network.ts"),
  ]);
  await using scratch = await mkdtempDisposable(join(tmpdir(), "varve-kvm-"));
  const directory = await withSmallBase(scratch.path, 2);
  await using network = await TestNetwork.start();
  const content = randomBytes(2 ** 20);
  network.onRequest = (_, response) => response.end(content);
  await using server = await network.startServer({ directory, seeded: false, args: ["--pool-size", "1"] });
  const patient = { ...server.sdk, ...PATIENT };
  const download = (name: string): string => `wget -q -O /dev/shm/${name} http://outside.test/`;
  const digests = (count: number): string => `${hash("sha1", content)}\n`.repeat(count);

  const volume = await Volume.create("kept", patient);
  const sandbox = await Sandbox.create({ ...patient, volumeMounts: { "/kept": volume } });
  // The VMM writes a download into memory by itself, which KVM's dirty log does not see.
  await sh(sandbox, `${download("first")}; cp /dev/shm/first /kept; httpd -p 8080 -h /dev/shm`);
  await sandbox.pause(patient);
  await sandbox.connect(patient);
  await sh(sandbox, download("second"));
  const child = await forkOf(sandbox);

  for (const each of [sandbox, child]) {
    assert.equal(await sh(each, "nproc; taskset 2 cut -d' ' -f39 /proc/self/stat"), "2\n1\n");
    await sh(each, `${download("third")}; echo 3 >/proc/sys/vm/drop_caches`);
    const check = "cd /dev/shm; sha1sum first second third /kept/first | cut -c-40";
    assert.equal(await sh(each, check), digests(4));
    const headers = { "e2b-sandbox-id": each.sandboxId, "e2b-sandbox-port": "8080" };
    const served = await fetch(`${server.url}/second`, { headers });
    assert.ok(content.equals(await served.bytes()));
  }
  await child.updateNetwork({ denyOut: [ALL_TRAFFIC] }, patient);
  assert.match(await sh(child, `wget -q -O- http://${OUTSIDE.public}/ 2>&1 || true`), /Connection refused/);
});
