// Runs a template's own commands, and passes their output on as it comes.
import { addAbortListener } from "node:events";
import { setTimeout } from "node:timers/promises";
import { RuntimeError } from "../errors.ts";
import type { Guest, ProcessReader } from "../guest/index.ts";
import type { SpawnOptions } from "../guest/spawn.ts";
import type { Command } from "../snapshots/details.ts";
import { Lines } from "./lines.ts";

const READY_MS_MAX = 10 * 60_000;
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

export function spawnCommand(guest: Guest, command: Command, options: SpawnOptions): Promise<ProcessReader> {
  if (typeof command !== "string") return guest.processes.spawn(command, options);
  return guest.processes.spawn(["/bin/bash", "-l", "-c", command], { ...options, fallbackProgram: "/bin/sh" });
}

/** Reads to the process's exit. An abort leaves it running. */
export async function follow(process: ProcessReader, { signal, onLine }: CommandOptions): Promise<Outcome> {
  using _reader = process;
  using _abort = addAbortListener(signal, () => process[Symbol.dispose]());
  const lines = new Lines(onLine);
  for await (const event of process) {
    if (event.type === "exit") return { exitCode: event.exitCode, tail: lines.end() };
    lines.add(event.type, event.data);
  }
  throw signal.reason;
}

export async function runCommand(guest: Guest, command: Command, options: CommandOptions): Promise<Outcome> {
  return follow(await spawnCommand(guest, command, options), options);
}

export function commandFailed(what: string, { tail }: Pick<Outcome, "tail">): RuntimeError {
  return new RuntimeError("BAD_REQUEST", tail ? `${what}. Its output ended with:\n${tail}` : `${what}.`);
}

async function awaitReady(guest: Guest, command: Command, options: CommandOptions): Promise<void> {
  const endsAt = Date.now() + READY_MS_MAX;
  for (let pauseMs = READY_RETRY_MS_MIN; ; pauseMs = Math.min(2 * pauseMs, READY_RETRY_MS_MAX)) {
    const outcome = await runCommand(guest, command, { ...options, onLine: undefined, timeoutMs: endsAt - Date.now() });
    if (outcome.exitCode === 0) return;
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
  await ready;
}
