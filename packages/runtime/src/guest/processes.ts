import { finished } from "node:stream/promises";
import { codeOf } from "@varve/native/portable";
import type { Accounts, AccountTable } from "./accounts.ts";
import { Batch, buffer, type Call } from "./batch.ts";
import type { Channel } from "./channel.ts";
import type { ProcessDefaults } from "./defaults.ts";
import { GuestError } from "./errors.ts";
import { ERRNO, SYS } from "./linux.ts";
import { ProcessOutput, type ProcessReader } from "./process-output.ts";
import { AGENT, CHUNK_MAX, PAYLOAD_MAX } from "./protocol.ts";
import { planSpawn, resizeTerminal, type SpawnOptions, type TerminalSize } from "./spawn.ts";
import { GuestStream } from "./stream.ts";

const LISTED_BYTES = 8;
const PROCESSES_MAX = 32768;
const LABEL_BYTES_MAX = PAYLOAD_MAX / 2 - CHUNK_MAX;
const ALL_LABELS_BYTES_MAX = 32 << 20;

export interface ListedProcess {
  readonly pid: number;
  /** It has been in the guest, so it may hold anything. */
  readonly label: string;
}

const about = (pid: number): { subject: string } => ({ subject: `Process ${pid}` });

/** The processes that any host has started in the guest. A pid that is not one of them gives `ESRCH`. */
export class Processes {
  readonly #channel: Channel;
  readonly #accounts: Accounts;
  readonly #defaults: ProcessDefaults;
  readonly #prepare: () => Promise<void>;
  readonly #outputs = new Map<number, { output: ProcessOutput; following: Promise<unknown> }>();
  readonly #inputTurns = new Map<number, Promise<unknown>>();
  #prepared: Promise<void> | undefined;

  /** `prepare` runs once, before the first process. */
  constructor(channel: Channel, accounts: Accounts, defaults: ProcessDefaults, prepare: () => Promise<void>) {
    this.#channel = channel;
    this.#accounts = accounts;
    this.#defaults = defaults;
    this.#prepare = prepare;
  }

  async spawn(argv: readonly string[], options: SpawnOptions = {}): Promise<ProcessReader> {
    if (Buffer.byteLength(options.label ?? "") > LABEL_BYTES_MAX) {
      throw new GuestError("BAD_ARGUMENT", "The command and its variables are too long. Pass long text in a file.");
    }
    const cached = this.#accounts.cached;
    this.#prepared ??= this.#prepare().catch((error) => {
      this.#prepared = undefined;
      throw error;
    });
    if (cached) {
      try {
        await this.#prepared;
        return await this.#spawn(argv, options, cached);
      } catch (error) {
        if (codeOf(error) !== "ESTALE" && codeOf(error) !== "UNKNOWN_USER") throw error;
      }
    }
    const [table] = await Promise.all([this.#accounts.load(), this.#prepared]);
    return this.#spawn(argv, options, table, false);
  }

  /** Reads on from where the last reader stopped, on this host or an earlier one. It also finds a recent exit. */
  async attach(pid: number): Promise<ProcessReader> {
    let entry = this.#outputs.get(pid);
    if (!entry) {
      const output = new ProcessOutput(this.#channel, () => this.#forget(pid, output));
      const batch = new Batch();
      batch.call(AGENT.follow, [pid, output.streamId], about(pid));
      entry = { output, following: this.#channel.run(batch, { inOrder: true }) };
      this.#outputs.set(pid, entry);
    }
    const reader = entry.output.addReader(pid);
    try {
      await entry.following;
      return reader;
    } catch (error) {
      reader[Symbol.dispose]();
      throw error;
    }
  }

  /** Those still running, oldest first. */
  async list(): Promise<ListedProcess[]> {
    const batch = new Batch();
    const call = batch.call(AGENT.list, buffer(PROCESSES_MAX * LISTED_BYTES));
    const table = (await this.#channel.run(batch, { inOrder: true })).output(call);
    const rows = Array.from({ length: Math.floor(table.length / LISTED_BYTES) }, (_, index) => ({
      pid: table.readUInt32LE(index * LISTED_BYTES),
      bytes: Math.min(table.readUInt32LE(index * LISTED_BYTES + 4), LABEL_BYTES_MAX),
    }));
    if (rows.reduce((sum, { bytes }) => sum + bytes, 0) > ALL_LABELS_BYTES_MAX) {
      throw new GuestError("LIMIT_EXCEEDED", "The running commands are too long to list. End some of them.");
    }
    const processes: ListedProcess[] = [];
    await this.#channel.runEach(rows.reverse(), (labels, { pid, bytes }) => {
      const label = labels.call(AGENT.label, [pid, ...buffer(bytes)], { tolerate: "any" });
      return (results) => results.succeeded(label) && processes.push({ pid, label: results.output(label).toString() });
    });
    return processes;
  }

  /** Nothing if the process is not running. */
  async label(pid: number): Promise<string | undefined> {
    const batch = new Batch();
    const label = batch.call(AGENT.label, [pid, ...buffer(LABEL_BYTES_MAX)], { tolerate: ERRNO.ESRCH });
    const results = await this.#channel.run(batch, { inOrder: true });
    return results.succeeded(label) ? results.output(label).toString() : undefined;
  }

  /** From then on the process's exit is reported without waiting for children that hold its output open. */
  async signal(pid: number, signal: number): Promise<void> {
    const batch = new Batch();
    batch.call(AGENT.signal, [pid, signal], about(pid));
    await this.#channel.run(batch, { inOrder: true });
  }

  async resize(pid: number, size: TerminalSize): Promise<void> {
    const batch = new Batch();
    resizeTerminal(batch, openInput(batch, pid), size);
    await this.#channel.run(batch, { inOrder: true });
  }

  /** Resolves once the pipe or terminal has taken all of it. Writes to one process keep their order. */
  write(pid: number, data: Uint8Array, signal?: AbortSignal): Promise<void> {
    return this.#inTurn(pid, async () => {
      signal?.throwIfAborted();
      const batch = new Batch();
      const head = data.subarray(0, CHUNK_MAX);
      const options = { ...about(pid), tolerate: ERRNO.EAGAIN };
      const write = batch.call(SYS.write, [openInput(batch, pid), head, head.length], options);
      const results = await this.#channel.run(batch, { inOrder: true });
      const written = results.succeeded(write) ? results.value(write) : 0;
      if (written < data.length) await this.#writeAsRead(pid, data.subarray(written), signal);
    });
  }

  closeInput(pid: number): Promise<void> {
    return this.#inTurn(pid, async () => {
      const batch = new Batch();
      batch.call(AGENT.closeInput, [pid], about(pid));
      await this.#channel.run(batch, { inOrder: true });
    });
  }

  async #spawn(
    argv: readonly string[],
    options: SpawnOptions,
    table: AccountTable,
    guarded = true,
  ): Promise<ProcessReader> {
    const account = table.resolve(options.user || this.#defaults.user);
    const batch = new Batch();
    if (guarded) this.#accounts.guard(batch);
    let pid = 0;
    const output = new ProcessOutput(this.#channel, () => this.#forget(pid, output));
    try {
      const request = { ...options, argv, account, defaults: this.#defaults, streamId: output.streamId };
      const readPid = planSpawn(batch, request);
      pid = readPid(await this.#channel.attempt(batch));
    } catch (error) {
      output.release();
      throw error;
    }
    this.#outputs.set(pid, { output, following: Promise.resolve() });
    return output.addReader(pid);
  }

  async #writeAsRead(pid: number, data: Uint8Array, signal?: AbortSignal): Promise<void> {
    const stream = new GuestStream(this.#channel, { ...about(pid), writeOnly: true });
    try {
      const batch = new Batch();
      stream.attach(batch, openInput(batch, pid));
      await this.#channel.run(batch, { inOrder: true });
      await finished(stream.end(data), { readable: false, signal });
    } finally {
      stream.destroy();
    }
  }

  #inTurn(pid: number, work: () => Promise<void>): Promise<void> {
    const result = (this.#inputTurns.get(pid) ?? Promise.resolve()).then(work);
    const leave = (): unknown => this.#inputTurns.get(pid) === turn && this.#inputTurns.delete(pid);
    const turn: Promise<unknown> = result.then(leave, leave);
    this.#inputTurns.set(pid, turn);
    return result;
  }

  #forget(pid: number, output: ProcessOutput): void {
    if (this.#outputs.get(pid)?.output === output) this.#outputs.delete(pid);
  }
}

function openInput(batch: Batch, pid: number): Call {
  return batch.call(AGENT.input, [pid], { ...about(pid), opens: "for-batch" });
}
