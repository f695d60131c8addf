// The system calls that start a process.
import { posix } from "node:path";
import type { Account } from "./accounts.ts";
import { type Argument, type Batch, type Call, intOf, type Results, structure } from "./batch.ts";
import { environmentOf, type ProcessDefaults, resolvePath } from "./defaults.ts";
import { GuestError, systemError } from "./errors.ts";
import { ERRNO, O, SYS } from "./linux.ts";
import { AGENT } from "./protocol.ts";

const TIOC = { SCTTY: 0x540e, SWINSZ: 0x5414, SPTLCK: 0x40045431, GPTPEER: 0x5441, SETS: 0x5402 };
const TTY_GID = 5;
const LAST_FD = 2 ** 32 - 1;
const PATH_ENTRIES_MAX = 256;

/** The kernel's defaults, plus IUTF8 so that a backspace erases a whole character. */
const TERMIOS = Buffer.concat([
  Buffer.from(Uint32Array.of(0o42400, 0o5, 0o2277, 0o105073).buffer),
  Buffer.from([0, 3, 28, 127, 21, 4, 0, 1, 0, 17, 19, 26, 0, 18, 15, 23, 22, 0, 0, 0]),
]);

export interface TerminalSize {
  readonly columns: number;
  readonly rows: number;
}

export interface SpawnOptions {
  readonly env?: Readonly<Record<string, string>>;
  readonly cwd?: string;
  /** Spelled as in `ProcessDefaults`. */
  readonly user?: string;
  /** Without it, the process reads the end of its input at once. */
  readonly stdin?: boolean;
  /** Runs it on a terminal of this size. */
  readonly terminal?: TerminalSize;
  /** Kills it after this much of the guest's own time, whether or not a host is connected. */
  readonly timeoutMs?: number;
  /** Run in its place, with the same arguments, if the program does not exist. */
  readonly fallbackProgram?: string;
  /** Kept by the agent, for `list` to return to any later host. */
  readonly label?: string;
}

export function resizeTerminal(batch: Batch, fd: Argument, size: TerminalSize): void {
  const winsize = Uint16Array.from([size.rows, size.columns, 0, 0], (value) => Math.min(value, 0xffff));
  batch.call(SYS.ioctl, [fd, TIOC.SWINSZ, new Uint8Array(winsize.buffer)], { subject: "The process's terminal" });
}

/** Standard input, output and error, as each side holds them. */
interface Wiring {
  readonly child: readonly Argument[];
  readonly agent: readonly Argument[];
}

function openTerminal(batch: Batch, account: Account, size: TerminalSize): Wiring {
  const flags = O.RDWR | O.NOCTTY | O.CLOEXEC;
  const options = { opens: "for-batch", subject: "A new terminal" } as const;
  const master = batch.call(SYS.open, ["/dev/ptmx", flags], options);
  batch.call(SYS.ioctl, [master, TIOC.SPTLCK, Buffer.alloc(4)]);
  const peer = batch.call(SYS.ioctl, [master, TIOC.GPTPEER, flags], options);
  batch.call(SYS.ioctl, [peer, TIOC.SETS, TERMIOS]);
  batch.call(SYS.fchown, [peer, account.uid, TTY_GID]);
  resizeTerminal(batch, master, size);
  return { child: [peer, peer, peer], agent: [duplicate(batch, master), master, -1] };
}

export function duplicate(batch: Batch, fd: Argument): Call {
  const F_DUPFD_CLOEXEC = 1030;
  return batch.call(SYS.fcntl, [fd, F_DUPFD_CLOEXEC, 0], { opens: "for-batch" });
}

function openPipes(batch: Batch, account: Account, stdin: boolean): Wiring {
  const pipe = (): Argument[] => {
    const call = batch.call(SYS.pipe2, [structure(8), O.CLOEXEC], { opens: "pair-for-batch", subject: "A new pipe" });
    // Opening /dev/stdout checks the pipe's owner.
    if (account.uid !== 0) batch.call(SYS.fchown, [intOf(call, 0), account.uid, account.gid]);
    return [intOf(call, 0), intOf(call, 1)];
  };
  const empty = (): Call =>
    batch.call(SYS.open, ["/dev/null", O.CLOEXEC], { opens: "for-batch", subject: "/dev/null" });
  const [input, output, error] = [stdin ? pipe() : [empty(), -1], pipe(), pipe()];
  return { child: [input[0], output[1], error[1]], agent: [input[1], output[0], error[0]] };
}

function candidatesFor(program: string, searchPath: string): string[] {
  if (program.includes("/")) return [program];
  return searchPath.split(":", PATH_ENTRIES_MAX).map((directory) => posix.join(directory, program));
}

export interface SpawnRequest extends SpawnOptions {
  readonly argv: readonly string[];
  readonly account: Account;
  readonly defaults: ProcessDefaults;
  readonly streamId: number;
}

/** Adds the calls, and returns what reads the pid from their results or says why there is none. */
export function planSpawn(batch: Batch, request: SpawnRequest): (results: Results) => number {
  const { argv, account, defaults, terminal, fallbackProgram } = request;
  if (!argv[0]) throw new GuestError("BAD_ARGUMENT", "A process needs a program to run.");
  const env = environmentOf(account, defaults, request.env);
  const cwd = resolvePath(request.cwd ?? "", account, defaults);
  const wiring = terminal ? openTerminal(batch, account, terminal) : openPipes(batch, account, request.stdin ?? false);
  const chdirs: Call[] = [];
  const execs: Call[] = [];
  const child = (): void => {
    batch.call(SYS.setsid, []);
    for (const [fd, source] of wiring.child.entries()) batch.call(SYS.dup2, [source, fd]);
    batch.call(SYS.close_range, [3, LAST_FD, 0], { tolerate: ERRNO.ENOSYS });
    if (terminal) batch.call(SYS.ioctl, [0, TIOC.SCTTY, 0]);
    batch.call(SYS.setgroups, [account.groups.length, new Uint8Array(Uint32Array.from(account.groups).buffer)]);
    if (account.gid !== 0) batch.call(SYS.setgid, [account.gid]);
    if (account.uid !== 0) batch.call(SYS.setuid, [account.uid]);
    // A user who cannot enter the default directory, as one with no home, starts at the root.
    if (request.cwd) chdirs.push(batch.call(SYS.chdir, [cwd]));
    else batch.call(SYS.chdir, [cwd], { tolerate: "any" });
    const variables = batch.vector(Object.entries(env).map(([name, value]) => `${name}=${value}`));
    for (const program of fallbackProgram ? [argv[0], fallbackProgram] : [argv[0]]) {
      const args = batch.vector(argv.with(0, program));
      for (const path of candidatesFor(program, env.PATH)) {
        execs.push(batch.call(SYS.execve, [path, args, variables], { tolerate: "any" }));
      }
    }
  };
  const pid = batch.enclose(AGENT.fork, [0], child, { subject: "A new process" });
  batch.call(AGENT.follow, [pid, request.streamId]);
  if (request.timeoutMs) batch.call(AGENT.deadline, [pid, Math.ceil(request.timeoutMs)]);
  // Signal zero: the terminal ends with its shell, whatever that has left in the background.
  if (terminal) batch.call(AGENT.signal, [pid, 0]);
  const label = Buffer.from(request.label ?? "");
  batch.call(AGENT.supervise, [pid, ...wiring.agent, label, label.length]);

  return (results) => {
    if (results.succeeded(pid)) return results.check().value(pid);
    const errnosOf = (calls: Call[]): number[] =>
      calls.map((call) => results.errno(call)).filter((errno) => errno > 0 && errno !== ERRNO.ECANCELED);
    const [chdirErrno] = errnosOf(chdirs);
    if (chdirErrno === ERRNO.ENOENT) throw new GuestError("BAD_DIRECTORY", `cwd '${cwd}' does not exist`);
    if (chdirErrno) throw new GuestError("BAD_DIRECTORY", systemError(chdirErrno, `cwd '${cwd}'`).message);
    const errnos = errnosOf(execs);
    if (errnos.length === 0) return results.check().value(pid);
    const telling = errnos.find((errno) => errno !== ERRNO.ENOENT && errno !== ERRNO.ENOTDIR);
    throw systemError(telling ?? ERRNO.ENOENT, `Cannot run '${argv[0]}'`);
  };
}
