// Runs a template's own commands, and passes their output on as it comes.
import { addAbortListener } from "node:events";
import { setTimeout } from "node:timers/promises";
import { RuntimeError } from "../errors.ts";
import type { Guest, ProcessReader } from "../guest/index.ts";
import type { SpawnOptions } from "../guest/spawn.ts";
import type { Command } from "../snapshots/details.ts";
import { Lines } from "./lines.ts";

export const READY_MS_MAX = 10 * 60_000;
const READY_RETRY_MS_MIN = 250;
const READY_RETRY_MS_MAX = 2000;
/** What E2B gives a start command when nothing says that it is ready. */
const UNCHECKED_START_MS = 20_000;

export interface CommandOptions extends SpawnOptions {
  readonly signal: AbortSignal;
  readonly onLine?: (line: string) => void;
}

export interface Outcome {
  readonly exitCode: number;
  /** The end of its output. */
  readonly tail: string;
}

export const commandText = (command: Command): string =>
  typeof command === "string" ? command : JSON.stringify(command);

function spawnCommand(guest: Guest, command: Command, options: SpawnOptions): Promise<ProcessReader> {
  if (typeof command !== "string") return guest.processes.spawn(command, options);
  return guest.processes.spawn(["/bin/bash", "-l", "-c", command], { ...options, fallbackProgram: "/bin/sh" });
}

/** Reads to the process's exit. An abort leaves it running. */
async function follow(process: ProcessReader, { signal, onLine }: CommandOptions): Promise<Outcome> {
  using _reader = process;
  using _abort = addAbortListener(signal, () => process[Symbol.dispose]());
  const lines = new Lines(onLine);
  for await (const event of process) {
    if (event.type === "exit") return { exitCode: event.exitCode, tail: lines.end() };
    lines.add(event.type, event.data);
  }
  throw signal.reason;
}

/** It ends at its exit, whatever it has left in the background. */
export async function runCommand(guest: Guest, command: Command, options: CommandOptions): Promise<Outcome> {
  const process = await spawnCommand(guest, command, options);
  // It fails if the process has ended already.
  guest.processes.signal(process.pid, 0).catch(() => {});
  return follow(process, options);
}

export function commandFailed(what: string, { tail }: Pick<Outcome, "tail">): RuntimeError {
  return new RuntimeError("BAD_REQUEST", tail ? `${what}. Its output ended with:\n${tail}` : `${what}.`);
}

async function awaitReady(guest: Guest, command: Command, options: CommandOptions): Promise<void> {
  const endsAt = Date.now() + READY_MS_MAX;
  let lastWords = "";
  for (let pauseMs = READY_RETRY_MS_MIN; ; pauseMs = Math.min(2 * pauseMs, READY_RETRY_MS_MAX)) {
    const outcome = await runCommand(guest, command, { ...options, onLine: undefined, timeoutMs: endsAt - Date.now() });
    if (outcome.exitCode === 0) return;
    if (outcome.tail && !lastWords) options.onLine?.(`Not ready yet: ${outcome.tail.split("\n").at(-1)}`);
    lastWords ||= outcome.tail;
    if (Date.now() + 2 * pauseMs >= endsAt) {
      throw commandFailed(`The ready command did not succeed within ${READY_MS_MAX / 60_000} minutes`, outcome);
    }
    await setTimeout(pauseMs, undefined, { signal: options.signal });
  }
}

/** Leaves the start command running, once the ready command has succeeded. The start command may also end, with 0. */
export async function startAndAwait(
  guest: Guest,
  { startCommand, readyCommand }: { readonly startCommand?: Command; readonly readyCommand?: Command },
  given: CommandOptions,
): Promise<void> {
  if (!startCommand && !readyCommand) return;
  const over = new AbortController();
  using _over = { [Symbol.dispose]: () => over.abort() };
  const options = { ...given, signal: AbortSignal.any([given.signal, over.signal]) };
  const started = startCommand && follow(await spawnCommand(guest, startCommand, options), options);
  const ready = readyCommand
    ? awaitReady(guest, readyCommand, options)
    : setTimeout(UNCHECKED_START_MS, undefined, { signal: options.signal });
  const outcome = await Promise.race(started ? [started, ready] : [ready]);
  if (outcome?.exitCode) throw commandFailed(`The start command exited with ${outcome.exitCode}`, outcome);
  // What it has left in the background gets a moment.
  await (outcome && !readyCommand ? setTimeout(READY_RETRY_MS_MAX, undefined, { signal: given.signal }) : ready);
}
