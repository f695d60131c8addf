import { type ChildProcessByStdio, execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempDisposableSync, readFileSync } from "node:fs";
import { availableParallelism, tmpdir } from "node:os";
import { join } from "node:path";
import type { Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { lazyBootFiles } from "../packages/runtime/src/host/boot-files.ts";
import { buildRoot, CACHE } from "./root.ts";

const VIRTIOFSD_PLACES = ["/usr/libexec/virtiofsd", "/usr/lib/qemu/virtiofsd"];
const MEMORY = "3G";
const SCRATCH_SIZE = "16G";
const CPUS_MAX = 4;
const KERNEL_ARGUMENTS = [
  "root=lab rootfstype=virtiofs rw init=/lab/init console=ttyS0 loglevel=3",
  // A fault in a driver ends the run, instead of leaving it to hang.
  "oops=panic panic=-1",
  // As for any emulated guest: see kernel-arguments.ts. KVM then hides the feature from its own guests too.
  "clearcpuid=cx16",
  // Emulation makes these costly, and nothing in the lab needs them.
  "mitigations=off nokaslr norandmaps init_on_alloc=0 cryptomgr.notests no_timer_check tsc=reliable",
].join(" ");

export interface GuestOptions {
  readonly timeoutMs: number;
  /**
   * For a command that starts VMs. The kernel patches its scheduler when the first starts and the last ends, and an
   * emulated CPU may run the old code after another has replaced it ("Oops: int3").
   */
  readonly oneCpu?: boolean;
  readonly signal?: AbortSignal;
  /** Gets each piece of the console's output. */
  readonly onOutput: (text: string) => void;
}

function labError(message: string): Error {
  return Object.assign(new Error(message), { code: "LAB" });
}

/** The child dies with this process, however that ends, and is killed when `resources` are disposed of. */
function start(
  resources: AsyncDisposableStack,
  directory: string,
  command: readonly string[],
): ChildProcessByStdio<null, Readable, Readable> {
  const child = spawn("setpriv", ["--pdeathsig", "KILL", ...command], {
    cwd: directory,
    stdio: ["ignore", "pipe", "pipe"],
  });
  const closed = once(child, "close").catch(() => {});
  resources.defer(async () => {
    child.kill("SIGKILL");
    await closed;
  });
  return child;
}

function qemuCommand({ oneCpu }: GuestOptions): string[] {
  return [
    ["qemu-system-x86_64", "-accel", "tcg,thread=multi", "-cpu", "max", "-M", "q35,memory-backend=ram"],
    ["-smp", `${oneCpu ? 1 : Math.min(CPUS_MAX, Math.max(2, availableParallelism()))}`, "-m", MEMORY],
    ["-object", `memory-backend-memfd,id=ram,size=${MEMORY},share=on`],
    ["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"],
    ["-chardev", "socket,id=root,path=root.sock", "-device", "vhost-user-fs-pci,chardev=root,tag=lab"],
    ["-drive", "file=scratch.img,format=raw,if=virtio,cache=unsafe"],
    ["-kernel", join(CACHE, "kernel/vmlinux"), "-append", KERNEL_ARGUMENTS],
  ].flat();
}

/**
 * Runs a command as root in an emulated guest that has its own ublk and KVM, and gives its exit status. The guest sees
 * the host's programs and the checkout at their own paths, read-only, and has no network. `TMPDIR` is an ext4 disk.
 */
export async function runInGuest(command: readonly string[], options: GuestOptions): Promise<number> {
  const virtiofsd = VIRTIOFSD_PLACES.find((path) => existsSync(path));
  if (virtiofsd === undefined || !existsSync(join(CACHE, "kernel/vmlinux"))) {
    throw labError("The lab needs virtiofsd and the guest kernel. Run 'scripts/setup.sh --tests'.");
  }
  if (process.getuid?.() !== 0) throw labError("The lab needs root.");
  await using resources = new AsyncDisposableStack();
  const directory = resources.use(mkdtempDisposableSync(join(tmpdir(), "varve-lab-"))).path;
  // A server in the guest needs these, and cannot write to the cache.
  if (process.env.VARVE_FIRECRACKER) await lazyBootFiles({ directory: CACHE, report: console.error }, directory)();
  const root = join(directory, "root");
  const shared = buildRoot(root, command);
  const formatting = ["-q", "-t", "ext4", "-O", "^has_journal", join(directory, "scratch.img"), SCRATCH_SIZE];
  execFileSync("mke2fs", formatting, { stdio: ["ignore", "ignore", "inherit"] });

  const share = join(import.meta.dirname, "share.sh");
  const server = start(resources, directory, ["unshare", "--mount", share, root, "root.sock", virtiofsd, ...shared]);
  // It also complains of every guest's end, so it is quoted only if it fails.
  const complaints = text(server.stderr);
  while (!existsSync(join(directory, "root.sock"))) {
    if (server.exitCode !== null) throw labError(`Cannot share files with the guest: ${await complaints}`);
    await setTimeout(10);
  }
  const qemu = start(resources, directory, qemuCommand(options));
  for (const stream of [qemu.stdout, qemu.stderr]) stream.setEncoding("utf8").on("data", options.onOutput);
  const timeout = AbortSignal.timeout(options.timeoutMs);
  try {
    await once(qemu, "close", { signal: AbortSignal.any(options.signal ? [timeout, options.signal] : [timeout]) });
  } catch {
    throw labError(timeout.aborted ? `The lab guest did not finish in ${options.timeoutMs / 1000} s.` : "Interrupted.");
  }
  const status = join(root, "lab/status");
  if (!existsSync(status)) throw labError("The lab guest ended before its command did, for the reason above.");
  return Number(readFileSync(status, "utf8"));
}
