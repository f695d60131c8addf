import { spawn } from "node:child_process";
import { availableParallelism } from "node:os";
import { extname, join } from "node:path";
import { createInterface } from "node:readline";
import type { Duplex, Writable } from "node:stream";
import type { ByteSource } from "@varve/overlaybd";
import { ImageError } from "../errors.ts";
import type { Bytes } from "../oci/content.ts";
import { CHANNEL_FD, type JobMessage, type JobRequest, type JobStart } from "./protocol.ts";

const ENTRY_POINT = join(import.meta.dirname, `main${extname(import.meta.filename)}`);
const STDERR_SIZE_MAX = 2000;
const THREADS_MAX = 32;

export interface Job {
  readonly request: JobRequest;
  /** Names the work in errors, such as `Cannot convert layer 2`. */
  readonly failure: string;
  readonly devices: readonly ByteSource[];
  /** Made with a signal that aborts when the job ends. */
  readonly input?: (signal: AbortSignal) => Bytes;
  readonly signal?: AbortSignal;
}

/**
 * Runs libext2fs in a process of its own, and gives what that puts out. The library is synchronous C that reads
 * hostile data: there it can neither stall nor crash the caller, and its memory is returned when it ends.
 */
export async function* runJob<Output>(job: Job): AsyncGenerator<Output> {
  job.signal?.throwIfAborted();
  const ending = new AbortController();
  const signal = AbortSignal.any(job.signal ? [job.signal, ending.signal] : [ending.signal]);
  const conditions = ENTRY_POINT.endsWith(".ts") ? ["--conditions=varve-source"] : [];
  const child = spawn(process.execPath, [...conditions, ENTRY_POINT], {
    stdio: ["pipe", "ignore", "pipe", "pipe"],
    env: { ...process.env, UV_THREADPOOL_SIZE: String(Math.min(availableParallelism() + 2, THREADS_MAX)) },
    // Outside the terminal's process group, so that Ctrl-C reaches only the caller, which cleans up.
    detached: true,
  });
  child.on("error", (error) => ending.abort(error));
  const exited = new Promise<string>((resolve) => child.on("close", (code, name) => resolve(name ?? `status ${code}`)));
  // Node never frees a signal from `any` that still has a listener, even once it has aborted.
  signal.addEventListener("abort", () => child.kill("SIGKILL"), { once: true });
  let stderr = "";
  child.stderr?.on("data", (text: Buffer) => {
    stderr = (stderr + text).slice(-STDERR_SIZE_MAX);
  });
  const channel = (child.stdio[CHANNEL_FD] as Duplex).on("error", () => {});
  const feeding = feed(child.stdin as Writable, job.input?.(signal) ?? [], signal).catch((error) =>
    ending.abort(error),
  );
  try {
    const start: JobStart = { request: job.request, deviceSizes: job.devices.map(({ size }) => size) };
    channel.write(`${JSON.stringify(start)}\n`);
    for await (const line of lines(channel)) {
      signal.throwIfAborted();
      const message: JobMessage = JSON.parse(line);
      if ("done" in message) return;
      if ("error" in message) {
        throw new ImageError(message.error.code, `${job.failure}: ${message.error.message.replace(/\.$/, "")}.`);
      }
      if ("output" in message) yield message.output as Output;
      else {
        const bytes = Buffer.allocUnsafe(message.read.length);
        await job.devices[message.read.device].read(message.read.position, bytes.length, bytes, 0, signal);
        channel.write(bytes);
      }
    }
    const status = await exited;
    signal.throwIfAborted();
    throw new ImageError("IMAGE_LOCAL", `${job.failure}: its process ended with ${status}. ${stderr}`.trim());
  } finally {
    ending.abort();
    channel.destroy();
    await Promise.all([exited, feeding]);
  }
}

/** A process that dies with bytes unread resets its channel, and its exit says more than that error. */
async function* lines(channel: Duplex): AsyncGenerator<string> {
  try {
    yield* createInterface({ input: channel });
  } catch {
    return;
  }
}

/** Rejects only for a fault of the input. The input's end is sent only once all of it has passed its checks. */
async function feed(stdin: Writable, input: Bytes, signal: AbortSignal): Promise<void> {
  stdin.on("error", () => {});
  for await (const piece of input) {
    const failed = await new Promise((resolve) => stdin.write(piece, resolve));
    if (failed || signal.aborted) return;
  }
  stdin.end();
}
