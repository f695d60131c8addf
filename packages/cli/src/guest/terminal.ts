// Lends this terminal to a process in a sandbox.
import { spawnSync } from "node:child_process";
import { constants } from "node:os";
import { PassThrough } from "node:stream";
import { Code } from "@varve/e2b-api/envd-client";
import { CliError } from "../errors.ts";
import { type CommandLine, configOf } from "./pipes.ts";
import { RemoteProcess, writeTo } from "./remote-process.ts";
import { hasConnectCode, type Session } from "./session.ts";

export const DETACH_KEY_NAME = "Ctrl-]";
const DETACH_KEY = 0x1d;
const TERMINAL_ENV = { TERM: "xterm-256color", LANG: "C.UTF-8" };
const ALTERNATE_SCREEN = { enter: "\x1b[?1049h", leave: "\x1b[?1049l" };
/** Plain text, a visible cursor, ordinary arrow keys, and no reports of pastes or of the mouse. */
const RESET_MODES = "\x1b[0m\x1b[?25h\x1b[?1l\x1b>\x1b[?2004l\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l";

const localSize = (): { cols: number; rows: number } => ({
  cols: process.stdout.columns || 80,
  rows: process.stdout.rows || 24,
});

export const hasTerminal = (): boolean => process.stdin.isTTY === true && process.stdout.isTTY === true;

/** Raw while it is held. Whatever a program has switched on and not off is undone with it. */
class RawTerminal implements Disposable {
  #isOnAlternateScreen = false;

  constructor() {
    process.stdin.setRawMode(true);
    // Node's raw mode still adds a return to each line feed, which misplaces what a full-screen program draws.
    spawnSync("stty", ["-opost"], { stdio: ["inherit", "ignore", "ignore"] });
  }

  show(data: Uint8Array): Promise<void> {
    const bytes = Buffer.from(data.buffer, data.byteOffset, data.length);
    const [entered, left] = [bytes.lastIndexOf(ALTERNATE_SCREEN.enter), bytes.lastIndexOf(ALTERNATE_SCREEN.leave)];
    if (entered !== left) this.#isOnAlternateScreen = entered > left;
    return writeTo(process.stdout, data);
  }

  [Symbol.dispose](): void {
    process.stdout.write((this.#isOnAlternateScreen ? ALTERNATE_SCREEN.leave : "") + RESET_MODES);
    process.stdin.setRawMode(false).pause();
  }
}

/** Gives the exit code, or nothing if the user detached. */
async function relay(remote: RemoteProcess): Promise<number | undefined> {
  using cleanup = new DisposableStack();
  const terminal = cleanup.use(new RawTerminal());
  const over = cleanup.adopt(new AbortController(), (controller) => controller.abort());
  const left = Promise.withResolvers<number | undefined>();
  const listen = (emitter: NodeJS.EventEmitter, event: string, listener: (data: Buffer) => unknown): void => {
    emitter.on(event, listener);
    cleanup.defer(() => emitter.off(event, listener));
  };

  // Keys queue here, so that detaching works while the process takes no input.
  const keys = new PassThrough();
  listen(process.stdin.resume(), "data", (data) =>
    data.includes(DETACH_KEY) ? left.resolve(undefined) : keys.write(data),
  );
  listen(process.stdout, "resize", () => remote.resize(localSize()).catch(() => {}));
  for (const name of ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"] as const) {
    listen(process, name, () => left.resolve(128 + constants.signals[name]));
  }
  const sendKeys = async (): Promise<void> => {
    // Keys that are lost with the server are seen to be, since they have no echo.
    for await (const data of keys) await remote.write("pty", data, over.signal).catch(() => {});
  };
  void sendKeys();
  const exited = remote.wait(async ({ data }) => {
    if (!over.signal.aborted) await terminal.show(data);
  }, over.signal);
  return await Promise.race([exited, left.promise]);
}

/** Gives the exit code, or nothing if the user detached. */
async function attend({ sandboxId }: Session, remote: RemoteProcess): Promise<number | undefined> {
  const exitCode = await relay(remote).catch((error) => {
    process.stderr.write("\n");
    throw error;
  });
  if (exitCode === undefined) console.error(`\nDetached. To return: varve connect ${sandboxId} --attach ${remote.pid}`);
  return exitCode;
}

function requireTerminal(): void {
  if (!hasTerminal())
    throw new CliError("This needs a terminal for both input and output. Use 'varve exec' without -t.");
}

export async function runOnTerminal(session: Session, command: CommandLine): Promise<number | undefined> {
  requireTerminal();
  const config = configOf({ ...command, env: { ...TERMINAL_ENV, ...command.env } });
  return attend(session, await RemoteProcess.start(session.envd, { process: config, pty: { size: localSize() } }));
}

export async function reattachTerminal(session: Session, pid: number): Promise<number | undefined> {
  requireTerminal();
  const remote = await RemoteProcess.attach(session.envd, pid).catch((cause) => {
    if (!hasConnectCode(cause, Code.NotFound)) throw cause;
    throw new CliError(`No shell has the pid ${pid}. 'varve connect ${session.sandboxId}' opens a new one.`, { cause });
  });
  // A change of size makes programs draw themselves again. One that has ended meanwhile still has its output.
  const size = localSize();
  for (const cols of [size.cols + 1, size.cols]) await remote.resize({ ...size, cols }).catch(() => {});
  return attend(session, remote);
}
