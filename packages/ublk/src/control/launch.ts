import { spawn } from "node:child_process";
import { once } from "node:events";
import { chmodSync, closeSync, mkdirSync, openSync, renameSync, statSync } from "node:fs";
import { connect, type Socket } from "node:net";
import { extname, join } from "node:path";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";
import { codeOf, messageOf } from "@varve/native/portable";
import type { DaemonOptions } from "../devices.ts";
import { DeviceError } from "../errors.ts";
import { EXIT_DIRECTORY_HELD, LOG_NAME, SOCKET_NAME, socketAddress } from "./protocol.ts";
import { storeSettings } from "./settings.ts";

const START_WAIT_MS = 120_000;
const HELD_RETRY_MS = 50;
const LOG_BYTES_MAX = 16 << 20;
/** Flushes run on libuv's pool, and four slow ones must not hold up every other device's. */
const THREAD_POOL_SIZE = 32;
/** Without these, V8 and glibc hold on to the buffers of past downloads, and the daemon grows with what it has fetched. */
const PROMPT_COLLECTION = ["--max-semi-space-size=2", "--heap-growing-percent=20"];
const PROMPT_MALLOC = { MALLOC_MMAP_THRESHOLD_: "65536", MALLOC_ARENA_MAX: "2" };

async function tryConnect(directory: string): Promise<Socket | undefined> {
  const fd = openSync(directory, "r");
  try {
    const socket = connect(socketAddress(fd, SOCKET_NAME));
    await once(socket, "connect");
    return socket;
  } catch (error) {
    if (["ENOENT", "ECONNREFUSED", "ECONNRESET", "EAGAIN"].includes(codeOf(error) ?? "")) return undefined;
    throw error;
  } finally {
    closeSync(fd);
  }
}

function openLog(directory: string): number {
  const path = join(directory, LOG_NAME);
  if ((statSync(path, { throwIfNoEntry: false })?.size ?? 0) > LOG_BYTES_MAX) renameSync(path, `${path}.1`);
  return openSync(path, "a", 0o600);
}

/** Starts a daemon and resolves when it listens or has ended. It says which on its descriptor 3. */
async function launch(directory: string): Promise<"listening" | "held" | "killed"> {
  const extension = extname(import.meta.filename);
  const program = join(import.meta.dirname, "..", "daemon", `main${extension}`);
  const flags = extension === ".ts" ? ["--conditions=varve-source"] : [];
  const log = openLog(directory);
  const child = spawn(process.execPath, [...PROMPT_COLLECTION, ...flags, program, directory], {
    argv0: "varve-blockd",
    cwd: "/",
    detached: true,
    env: { ...process.env, ...PROMPT_MALLOC, UV_THREADPOOL_SIZE: `${THREAD_POOL_SIZE}` },
    stdio: ["ignore", log, log, "pipe"],
  });
  closeSync(log);
  const exited = once(child, "exit");
  exited.catch(() => {});
  const report = await text(child.stdio[3] as NodeJS.ReadableStream);
  if (report === "ready") {
    child.unref();
    return "listening";
  }
  const [status, signal] = await exited;
  if (status === EXIT_DIRECTORY_HELD) return "held";
  if (signal === "SIGKILL") return "killed";
  const reason = report || `it ended with ${signal ?? `status ${status}`}. See ${join(directory, LOG_NAME)}.`;
  throw new DeviceError("DEVICE_DAEMON_FAILED", `The block daemon did not start: ${reason}`);
}

function explain(cause: unknown): DeviceError {
  if (cause instanceof DeviceError) return cause;
  const mend = codeOf(cause) === "EACCES" || codeOf(cause) === "EPERM" ? " Run as root." : "";
  return new DeviceError("DEVICE_DAEMON_FAILED", `Cannot reach the block daemon: ${messageOf(cause)}.${mend}`, {
    cause,
  });
}

export function prepareDirectory(options: DaemonOptions): void {
  try {
    mkdirSync(options.directory, { recursive: true });
    chmodSync(options.directory, 0o700);
    storeSettings(options.directory, options);
  } catch (error) {
    throw explain(error);
  }
}

/** Connects to the directory's daemon, and first starts one if there is none. */
export async function reachDaemon(directory: string): Promise<Socket> {
  try {
    for (const deadline = performance.now() + START_WAIT_MS; performance.now() < deadline; ) {
      const socket = await tryConnect(directory);
      if (socket) return socket;
      // A daemon that listens is worth a try, however long it took to start.
      const started = (await launch(directory)) === "listening" ? await tryConnect(directory) : undefined;
      if (started) return started;
      await setTimeout(HELD_RETRY_MS);
    }
  } catch (error) {
    throw explain(error);
  }
  const advice = `See ${join(directory, LOG_NAME)}.`;
  throw new DeviceError("DEVICE_DAEMON_FAILED", `A block daemon holds ${directory} and does not answer. ${advice}`);
}
