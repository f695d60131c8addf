// Each VMM alone, in a directory that has its disks.
import { once } from "node:events";
import { symlink } from "node:fs/promises";
import { connect, type Socket } from "node:net";
import { join } from "node:path";
import type { Duplex } from "node:stream";
import { setTimeout } from "node:timers/promises";
import { defaultCacheDirectory } from "../../packages/runtime/src/host/cache.ts";
import { findProgram } from "../../packages/runtime/src/host/programs.ts";
import type { Step } from "../../packages/runtime/src/jail/launcher.ts";
import { tapStep } from "../../packages/runtime/src/vmm/confinement.ts";
import { FirecrackerApi } from "../../packages/runtime/src/vmm/firecracker-api.ts";
import { findFirecracker } from "../../packages/runtime/src/vmm/firecracker-release.ts";
import * as requests from "../../packages/runtime/src/vmm/firecracker-requests.ts";
import { inspectHostCpu } from "../../packages/runtime/src/vmm/host-cpu.ts";
import { listenSteps, loadArguments, snapshotSteps } from "../../packages/runtime/src/vmm/qemu-arguments.ts";
import { Qmp } from "../../packages/runtime/src/vmm/qmp.ts";
import type { LoadRequest } from "../../packages/runtime/src/vmm/vmm.ts";
import { VsockStream } from "../../packages/runtime/src/vmm/vsock-stream.ts";
import { output } from "../../test/support/run.ts";

/** QEMU 7 migrates to a file only by a descriptor that was passed to it, which Node cannot do. */
const PASS_FILE = `
import os, socket
qmp = socket.socket(socket.AF_UNIX)
qmp.connect("qmp")
replies = qmp.makefile()
for command in (b'{"execute":"qmp_capabilities"}', b'{"execute":"getfd","arguments":{"fdname":"full"}}'):
    socket.send_fds(qmp, [command], [os.open("full", os.O_WRONLY | os.O_CREAT)])
    while '"return"' not in replies.readline(): pass`;

type Setting = Omit<LoadRequest, "disk" | "rack" | "networkNamespace"> & { readonly ownDefaults: boolean };

interface BareVmm {
  readonly steps: readonly Step[];
  readonly command: readonly string[];
  connectAgent(signal: AbortSignal): Promise<Duplex>;
  saveFully(): Promise<number>;
}

export async function bareQemu(setting: Setting): Promise<BareVmm> {
  const { directory, ownDefaults } = setting;
  const disk = { path: "", frontEnd: "fuse" } as const;
  const args = loadArguments({ ...setting, disk, rack: disk, networkNamespace: "" }, inspectHostCpu())
    .map((argument) => argument.replace('"cache":{"direct":true}', '"drop-cache":false'))
    .map((argument) => (ownDefaults ? argument.replace(/,tb-size=\d+/, "") : argument));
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
  return {
    steps: [...listenSteps, ...snapshotSteps(setting), tapStep, ["filter"]],
    command: [findProgram("qemu-system-x86_64"), ...args],
    connectAgent: async () => connect(join(directory, "agent")),
    saveFully,
  };
}

export async function bareFirecracker({ directory, memoryPath, statePath, ownDefaults }: Setting): Promise<BareVmm> {
  const load = { ...requests.loadRequest, body: { ...requests.loadRequest.body, track_dirty_pages: !ownDefaults } };
  await symlink(memoryPath, join(directory, requests.MEMORY_FILE));
  await symlink(statePath, join(directory, requests.LOADED_STATE_FILE));
  const dial = async (name: string): Promise<Socket> => {
    const socket = connect(join(directory, name)).on("error", () => {});
    await once(socket, "connect");
    return socket;
  };
  const api = new FirecrackerApi(() => dial(requests.API_SOCKET));
  const connectAgent = async (signal: AbortSignal): Promise<Duplex> => {
    while (!(await dial(requests.API_SOCKET).catch(() => undefined))?.destroy()) await setTimeout(1, 0, { signal });
    await api.send(load);
    return new VsockStream(() => dial(requests.VSOCK_SOCKET));
  };
  const saveFully = async (): Promise<number> => {
    const full = { ...requests.saveRequest, body: { ...requests.saveRequest.body, snapshot_type: "Full" } };
    const savingAt = performance.now();
    await api.send(requests.stopRequest, full);
    return performance.now() - savingAt;
  };
  const { firecracker } = await findFirecracker(defaultCacheDirectory());
  return { steps: [], command: [firecracker, "--api-sock", requests.API_SOCKET], connectAgent, saveFully };
}
