// An emulated VM with nothing of the runtime around it, on a root file system that holds only BusyBox.
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { copyFile, mkdir, mkdtemp, rm, symlink, truncate, writeFile } from "node:fs/promises";
import { connect, type Socket } from "node:net";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { promisify } from "node:util";
import { Guest, type ProcessDefaults } from "../../src/guest/index.ts";
import { buildInitramfs } from "../../src/guest/initramfs.ts";
import { AGENT_PORT_NAME } from "../../src/guest/protocol.ts";

const run = promisify(execFile);
export const KERNEL = join(process.env.VARVE_CACHE_DIR ?? ".varve", "kernel");
const BUSYBOX = "/bin/busybox";
const KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 reboot=t pci=off tsc=reliable no_timer_check mitigations=off";

export interface BareVm extends AsyncDisposable {
  /** The port takes one connection at a time, so close the last one first. */
  socket(): Promise<Socket>;
  connect(options?: { hostname?: string; defaults?: Partial<ProcessDefaults>; reseed?: boolean }): Promise<Guest>;
  /** Freezes and thaws the whole VMM. */
  signal(signal: "SIGSTOP" | "SIGCONT"): void;
}

export async function makeDisk(directory: string, files: Record<string, string>, sizeMiB = 1024): Promise<string> {
  const [root, disk] = [join(directory, "root"), join(directory, "disk")];
  await mkdir(join(root, "bin"), { recursive: true });
  await copyFile(BUSYBOX, join(root, "bin/busybox"));
  const applets = (await run(BUSYBOX, ["--list"])).stdout.split("\n").filter((name) => name && name !== "busybox");
  await Promise.all(applets.map((name) => symlink("busybox", join(root, "bin", name))));
  for (const [path, text] of Object.entries(files)) {
    await mkdir(dirname(join(root, path)), { recursive: true });
    await writeFile(join(root, path), text);
  }
  await run("/sbin/mke2fs", ["-q", "-t", "ext4", "-b", "4096", "-d", root, disk, `${sizeMiB}M`]);
  // Leaves the file system room to grow.
  await truncate(disk, 2 * sizeMiB * 2 ** 20);
  return disk;
}

export async function startBareVm(files: Record<string, string> = {}): Promise<BareVm> {
  await using cleanup = new AsyncDisposableStack();
  const directory = await mkdtemp(join(tmpdir(), "varve-guest-"));
  cleanup.defer(() => rm(directory, { recursive: true, force: true }));
  const [initramfs, socketPath] = [join(directory, "initramfs"), join(directory, "agent")];
  await writeFile(initramfs, await buildInitramfs(KERNEL));
  const disk = await makeDisk(directory, files);
  const args = [
    ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"],
    ["-accel", "tcg", "-cpu", "max,erms=off,fsrm=off,la57=off", "-machine", "microvm", "-m", "512M"],
    ["-global", "virtio-mmio.force-legacy=off"],
    ["-kernel", join(KERNEL, "vmlinux"), "-initrd", initramfs, "-append", `${KERNEL_OPTIONS} tsc_early_khz=2000000`],
    ["-drive", `id=root,file=${disk},format=raw,if=none,cache=unsafe`, "-device", "virtio-blk-device,drive=root"],
    ["-chardev", `socket,id=agent,path=${socketPath},server=on,wait=off`, "-device", "virtio-serial-device"],
    ["-device", `virtserialport,chardev=agent,name=${AGENT_PORT_NAME}`],
  ].flat();
  const qemu = spawn("qemu-system-x86_64", args, { stdio: ["ignore", "inherit", "inherit"] });
  const exited = once(qemu, "exit");
  cleanup.defer(async () => {
    qemu.kill("SIGKILL");
    await exited;
  });

  const socket = async (): Promise<Socket> => {
    for (;;) {
      try {
        const connection = connect(socketPath);
        await once(connection, "connect");
        return connection;
      } catch (error) {
        if (qemu.exitCode !== null || qemu.signalCode !== null) throw error;
        await setTimeout(10);
      }
    }
  };
  const kept = cleanup.move();
  return {
    socket,
    connect: async ({ hostname = "bare", defaults, reseed = true } = {}) =>
      Guest.connect(await socket(), {
        hostname,
        defaults: { env: {}, user: "", workingDir: "", ...defaults },
        reseed,
        signal: AbortSignal.timeout(100_000),
      }),
    signal: (signal) => void qemu.kill(signal),
    [Symbol.asyncDispose]: () => kept.disposeAsync(),
  };
}
