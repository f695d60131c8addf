import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync } from "node:fs";
import { open, readFile, rm, symlink, writeFile } from "node:fs/promises";
import { connect } from "node:net";
import { join } from "node:path";
import { Stack } from "@varve/overlaybd";
import { Guest } from "@varve/runtime";
import { findProgram } from "../../packages/runtime/src/host/programs.ts";
import { launch, type Step } from "../../packages/runtime/src/jail/launcher.ts";
import { keys, type PublishedBlob, snapshotDocumentSchema } from "../../packages/runtime/src/repository/documents.ts";
import { inspectHostCpu } from "../../packages/runtime/src/vmm/host-cpu.ts";
import { listenSteps, loadArguments, snapshotSteps, tapStep } from "../../packages/runtime/src/vmm/qemu-arguments.ts";
import { Qmp } from "../../packages/runtime/src/vmm/qmp.ts";
import { TAP_NAME } from "../../packages/runtime/src/vmm/vmm.ts";
import { output } from "../../test/support/run.ts";

const CHUNK_BYTES = 2 ** 20;

/** QEMU 7 migrates to a file only by a descriptor that was passed to it, which Node cannot do. */
const PASS_FILE = `
import os, socket
qmp = socket.socket(socket.AF_UNIX)
qmp.connect("qmp")
replies = qmp.makefile()
for command in (b'{"execute":"qmp_capabilities"}', b'{"execute":"getfd","arguments":{"fdname":"full"}}'):
    socket.send_fds(qmp, [command], [os.open("full", os.O_WRONLY | os.O_CREAT)])
    while '"return"' not in replies.readline(): pass`;

/** A snapshot as plain files, which is all that a VMM needs. */
export interface PlainSnapshot {
  readonly directory: string;
  readonly cpuCount: number;
  readonly memoryMiB: number;
  readonly statePath: string;
}

async function flatten(layers: string[], path: string): Promise<void> {
  await using stack = await Stack.open(layers);
  await using file = await open(path, "w");
  await file.truncate(stack.size);
  const buffer = Buffer.alloc(CHUNK_BYTES);
  for (const { position, length, zeroed } of stack.extents()) {
    for (let done = 0; !zeroed && done < length; done += CHUNK_BYTES) {
      const bytes = Math.min(CHUNK_BYTES, length - done);
      await stack.read(position + done, bytes, buffer, 0);
      await file.write(buffer, 0, bytes, position + done);
    }
  }
  await file.sync();
}

export async function toPlainFiles(repository: string, snapshotId: string, directory: string): Promise<PlainSnapshot> {
  const document = JSON.parse(await readFile(join(repository, keys.snapshot(snapshotId)), "utf8"));
  const { disk, memory, cpuCount, memoryMiB } = snapshotDocumentSchema.parse(document).content;
  if (!memory) throw new Error("The snapshot has no memory.");
  const pathOf = ({ digest }: PublishedBlob): string => join(repository, keys.blob(digest));
  await flatten(disk.map(pathOf), join(directory, "disk"));
  await flatten(memory.layers.map(pathOf), join(directory, "memory"));
  return { directory, cpuCount, memoryMiB, statePath: pathOf(memory.state) };
}

export interface BareVm extends AsyncDisposable {
  readonly guest: Guest;
  /** From the spawn to the agent's first answer. */
  readonly startMs: number;
  /** QEMU's own snapshot: a migration of the stopped VM to a file. Gives the time that it took. */
  saveFully(): Promise<number>;
}

/** A namespace with a tap and nothing else. */
async function emptyNetwork(cleanup: AsyncDisposableStack): Promise<string> {
  const script = `ip tuntap add ${TAP_NAME} mode tap && echo && read _`;
  const holder = cleanup.use(spawn("unshare", ["--net", "sh", "-c", script], { stdio: ["pipe", "pipe", "inherit"] }));
  await once(holder.stdout, "readable");
  return `/proc/${holder.pid}/ns/net`;
}

/** The same QEMU as the product's, with the same devices, and no jail or anything else of Varve. */
export async function startBareVm(snapshot: PlainSnapshot, networkNamespace?: string): Promise<BareVm> {
  await using cleanup = new AsyncDisposableStack();
  const directory = mkdtempSync(join(snapshot.directory, "vm-"));
  cleanup.defer(() => rm(directory, { recursive: true }));
  const disk = { path: join(snapshot.directory, "disk"), frontEnd: "fuse" } as const;
  await symlink(disk.path, join(directory, "root"));
  await writeFile(join(directory, "rack"), Buffer.alloc(4096));
  const args = loadArguments({ ...snapshot, directory, disk, rack: disk, networkNamespace: "" }, inspectHostCpu()).map(
    (argument) => argument.replace('"direct":true', '"direct":false'),
  );
  const steps: Step[] = [
    ...listenSteps,
    ...snapshotSteps({ ...snapshot, memoryPath: join(snapshot.directory, "memory") }),
    ["network", networkNamespace ?? (await emptyNetwork(cleanup))],
    tapStep,
    ["filter"],
  ];
  const command = [findProgram("qemu-system-x86_64"), ...args];

  const startedAt = performance.now();
  const launched = cleanup.use(await launch(directory, steps, command));
  cleanup.defer(async () => {
    launched.process.kill("SIGKILL");
    await launched.process.exited;
  });
  launched.proceed();
  const defaults = { env: {}, user: "", workingDir: "" };
  const options = { hostname: "bare", defaults, reseed: true, signal: AbortSignal.timeout(60_000) };
  const guest = await Guest.connect(connect(join(directory, "agent")), options);
  const startMs = performance.now() - startedAt;
  cleanup.defer(() => guest.close());

  const saveFully = async (): Promise<number> => {
    await output("python3", ["-c", PASS_FILE], { cwd: directory });
    const qmp = new Qmp(connect(join(directory, "qmp")));
    await qmp.execute("migrate-set-capabilities", { capabilities: [{ capability: "events", state: true }] });
    await qmp.execute("migrate-set-parameters", { "max-bandwidth": 2 ** 40 });
    const finished = Promise.withResolvers<void>();
    qmp.onEvent = (name, data) => {
      if (name === "MIGRATION" && data?.status === "completed") finished.resolve();
      if (name === "MIGRATION" && data?.status === "failed") finished.reject(new Error("The migration failed."));
    };
    const savingAt = performance.now();
    await Promise.all([qmp.execute("stop"), qmp.execute("migrate", { uri: "fd:full" }), finished.promise]);
    return performance.now() - savingAt;
  };
  const resources = cleanup.move();
  return { guest, startMs, saveFully, [Symbol.asyncDispose]: () => resources.disposeAsync() };
}
