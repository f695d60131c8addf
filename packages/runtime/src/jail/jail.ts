import { once } from "node:events";
import { closeSync, constants, fstatSync, openSync, type Stats } from "node:fs";
import { type FileHandle, open, writeFile } from "node:fs/promises";
import { connect, type OnReadOpts, Socket } from "node:net";
import { join } from "node:path";
import type { ProcessHandle } from "@varve/native";
import { syncPath } from "@varve/native/portable";
import { RuntimeError } from "../errors.ts";
import type { Cgroup } from "./cgroup.ts";
import { OutputTail } from "./output-tail.ts";

/** The named pipe, in a VM's directory, that is its VMM's standard error. */
export const LOG_PIPE = "log";

const O_PATH = 0o10000000;
const LAST_LINES = 4;
/** The kernel marks those that it is unsure of with "?", and they do not match. */
const STACK_FRAME = /\] {2}([\w.]+)\+0x/;
const STACK_FRAMES_MAX = 10;

/** A confined VMM, started by this server or by an earlier one. Whatever comes out of it is hostile. */
export class Jail {
  readonly pid: number;
  readonly directory: string;
  /** Resolves when the process has ended and its cgroup is gone, with its last words. */
  readonly exited: Promise<string>;
  readonly #process: ProcessHandle;
  readonly #log: OutputTail;
  #console: OutputTail | undefined;
  #ended = false;

  constructor(process: ProcessHandle, cgroup: Cgroup, directory: string) {
    this.pid = process.pid;
    this.directory = directory;
    this.#process = process;
    this.#log = this.#readPipe(LOG_PIPE);
    this.exited = process.exited.then(async () => {
      this.#ended = true;
      await Promise.all([cgroup.remove(), this.#log.drain(), this.#console?.drain()]);
      return this.#lastWords();
    });
  }

  get ended(): boolean {
    return this.#ended;
  }

  /** Takes the guest's console from a pipe or a socket in the VM's directory. */
  openConsole(name: string, kind: "pipe" | "socket"): OutputTail {
    this.#console =
      kind === "pipe" ? this.#readPipe(name) : new OutputTail((onread) => dial(join(this.directory, name), onread));
    return this.#console;
  }

  /** To a socket in the VM's directory. */
  connect(name: string): Promise<Socket> {
    return connected(() => dial(join(this.directory, name)));
  }

  /** To a socket that the VMM has made in its root. */
  connectInside(name: string): Promise<Socket> {
    return connected(() => dial(this.#inside(name)));
  }

  /** Opens a file in the VMM's root, which may have put a link, a pipe or a device in its place. */
  async openInside(name: string, bytesMax: number, flags = constants.O_RDONLY): Promise<FileHandle> {
    using entry = pin(this.#inside(name));
    if (entry.status.isFile() && entry.status.size <= bytesMax) return await open(entry.path, flags);
    throw new RuntimeError("VM_FAILED", `The VMM's ${name} is not a plain file of at most ${bytesMax} bytes.`);
  }

  /** Writes back what the host caches of a block device in the VMM's root. It does nothing to any other file. */
  async flushDevice(name: string): Promise<void> {
    using entry = pin(this.#inside(name));
    if (entry.status.isBlockDevice()) await syncPath(entry.path);
  }

  /** Copies, so that the VMM never holds a file of the host's. */
  async copyOut(name: string, bytesMax: number, path: string): Promise<void> {
    await using file = await this.openInside(name, bytesMax);
    const buffer = Buffer.allocUnsafe(Math.min(bytesMax, fstatSync(file.fd).size));
    const { bytesRead } = await file.read(buffer, 0, buffer.length, 0);
    await writeFile(path, buffer.subarray(0, bytesRead), { mode: 0o600 });
  }

  /** Resolves when the process has ended. */
  async kill(): Promise<void> {
    this.#process.kill("SIGKILL");
    await this.exited;
  }

  /** Lets go of the process, which runs on. */
  release(): void {
    this.#log.close();
    this.#console?.close();
    this.#process[Symbol.dispose]();
  }

  #inside(name: string): string {
    // The number may be another jail's by now.
    if (this.#ended) throw new RuntimeError("VM_FAILED", "The VM has ended.");
    return `/proc/${this.pid}/root/${name}`;
  }

  #readPipe(name: string): OutputTail {
    const fd = openSync(join(this.directory, name), constants.O_RDONLY | constants.O_NONBLOCK);
    return new OutputTail((onread) => new Socket({ fd, readable: true, writable: false, onread }));
  }

  #lastWords(): string {
    const console = this.#console?.lines() ?? [];
    // A panic's cause lies within a page of registers and stack.
    const causes = console.filter((line) => /BUG|Oops|RIP:|Kernel panic|varve-agent:/.test(line));
    const said = causes.length > 0 ? causes : console;
    const calls = console.flatMap((line) => STACK_FRAME.exec(line)?.[1] ?? []).slice(0, STACK_FRAMES_MAX);
    const words = [this.#log.lines(), said].flatMap((lines) => lines.slice(-LAST_LINES));
    return [...words, ...(calls.length > 0 ? [`in ${calls.join(" < ")}`] : [])].join(" | ");
  }
}

/** Holds a directory's entry without opening or following it. Its `path` is short, and cannot come to mean another. */
function pin(path: string): Disposable & { readonly path: string; readonly status: Stats } {
  const fd = openSync(path, O_PATH | constants.O_NOFOLLOW);
  return { path: `/proc/self/fd/${fd}`, status: fstatSync(fd), [Symbol.dispose]: () => closeSync(fd) };
}

function dial(path: string, onread?: OnReadOpts): Socket {
  using entry = pin(path);
  if (!entry.status.isSocket()) throw new Error(`${path} is not a socket.`);
  // Node makes the call at once, and only reports on it later.
  return connect({ path: entry.path, onread }).on("error", () => {});
}

async function connected(start: () => Socket): Promise<Socket> {
  try {
    const socket = start();
    await once(socket, "connect");
    return socket;
  } catch (cause) {
    throw new RuntimeError("VM_FAILED", "The VM has ended.", { cause });
  }
}
