import { once } from "node:events";
import type { Writable } from "node:stream";
import { setTimeout } from "node:timers/promises";
import { Code, type EnvdClient, type EventResponse, exitCodeOf, type Signal } from "@varve/e2b-api/envd-client";
import { CliError } from "../errors.ts";
import { hasConnectCode, isCut } from "./session.ts";

/** Long enough for a server to be restarted. */
const RECONNECT_MS = 60_000;
const RECONNECT_INTERVAL_MS = 200;

type StartRequest = Parameters<EnvdClient["processes"]["start"]>[0];
type Events = AsyncIterator<EventResponse>;

export interface Output {
  readonly source: "stdout" | "stderr" | "pty";
  readonly data: Uint8Array;
}

export async function writeTo(stream: Writable, data: Uint8Array): Promise<void> {
  if (!stream.write(data)) await once(stream, "drain");
}

async function pidFrom(events: Events): Promise<number> {
  const { done, value } = await events.next();
  const event = done ? undefined : value.event?.event;
  if (event?.case !== "start") throw new CliError("The server did not say which process it had started.");
  return event.value.pid;
}

/** A process in a sandbox. It is found again if the server restarts. */
export class RemoteProcess {
  readonly pid: number;
  readonly #envd: EnvdClient;
  readonly #process: { selector: { case: "pid"; value: number } };
  #events: Events;

  private constructor(envd: EnvdClient, pid: number, events: Events) {
    this.pid = pid;
    this.#envd = envd;
    this.#process = { selector: { case: "pid", value: pid } };
    this.#events = events;
  }

  static async start(envd: EnvdClient, request: StartRequest): Promise<RemoteProcess> {
    const events = envd.processes.start(request)[Symbol.asyncIterator]();
    return new RemoteProcess(envd, await pidFrom(events), events);
  }

  static async attach(envd: EnvdClient, pid: number): Promise<RemoteProcess> {
    const events = envd.processes
      .connect({ process: { selector: { case: "pid", value: pid } } })
      [Symbol.asyncIterator]();
    return new RemoteProcess(envd, await pidFrom(events), events);
  }

  /** Gives the exit code. */
  async wait(onOutput: (output: Output) => Promise<void>, signal: AbortSignal): Promise<number> {
    for (;;) {
      const event = await this.#next(signal);
      if (event?.case === "end") return exitCodeOf(event.value);
      const output = event?.case === "data" ? event.value.output : undefined;
      if (output?.case) await onOutput({ source: output.case, data: output.value });
    }
  }

  /** False if the process takes no more input. */
  async write(kind: "stdin" | "pty", value: Uint8Array, signal: AbortSignal): Promise<boolean> {
    const request = { process: this.#process, input: { input: { case: kind, value } } };
    return this.#deliver(() => this.#envd.processes.sendInput(request), signal);
  }

  async closeInput(signal: AbortSignal): Promise<void> {
    await this.#deliver(() => this.#envd.processes.closeStdin({ process: this.#process }), signal);
  }

  async resize(size: { cols: number; rows: number }): Promise<void> {
    await this.#envd.processes.update({ process: this.#process, pty: { size } });
  }

  async kill(signal: Signal): Promise<void> {
    await this.#envd.processes.sendSignal({ process: this.#process, signal });
  }

  async #next(signal: AbortSignal): Promise<NonNullable<EventResponse["event"]>["event"] | undefined> {
    try {
      const { done, value } = await this.#events.next();
      if (done) throw new CliError(`The server stopped reporting on process ${this.pid}.`);
      return value.event?.event;
    } catch (error) {
      // Asking after a sandbox that has just been paused could wake it.
      if (!isCut(error) || `${error}`.includes("was not found")) throw error;
      await this.#awaitServer(signal);
      this.#events = this.#envd.processes.connect({ process: this.#process })[Symbol.asyncIterator]();
      return undefined;
    }
  }

  async #deliver(send: () => Promise<unknown>, signal: AbortSignal): Promise<boolean> {
    try {
      await send();
      return true;
    } catch (error) {
      if (hasConnectCode(error, Code.FailedPrecondition, Code.NotFound)) return false;
      // Only what never reached the server can be sent again without being had twice.
      if (!`${error}`.includes("ECONNREFUSED")) throw error;
      await this.#awaitServer(signal);
      return this.#deliver(send, signal);
    }
  }

  async #awaitServer(signal: AbortSignal): Promise<void> {
    for (const deadline = Date.now() + RECONNECT_MS; ; ) {
      await setTimeout(RECONNECT_INTERVAL_MS, undefined, { signal });
      try {
        return await this.#envd.checkHealth();
      } catch (error) {
        if (!isCut(error) || Date.now() > deadline) throw error;
      }
    }
  }
}
