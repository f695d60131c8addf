import { setTimeout as sleep } from "node:timers/promises";
import {
  Code,
  ConnectError,
  type EnvdClient,
  type EventResponse,
  exitCodeOf,
  Signal,
} from "@varve/e2b-api/envd-client";
import type { Environment } from "../pod/environment.ts";
import type { Container, Pod } from "../pod/schema.ts";
import { verdictsOf } from "./probes.ts";

/** By it a later controller, or one that starts a sandbox from a snapshot, finds the command running. */
const TAG = "varve-container";
/** A command that writes more is held back, so that it cannot keep the controller busy. */
const OUTPUT_BYTES_PER_MS = 4096;
const TAIL_BYTES = 800;
const CANNOT_START = 128;
const VANISHED = 137;

type Events = AsyncIterator<EventResponse>;

export interface Exit {
  readonly code: number;
  readonly message?: string;
}

const hasCode = (error: unknown, ...codes: Code[]): error is ConnectError =>
  error instanceof ConnectError && codes.includes(error.code);

/** One run of a container's command, and its probes. The command lives in the guest, and outlives this. */
export class Run implements Disposable {
  pid: number | undefined;
  ready = false;
  exit: Exit | undefined;
  /** The stream broke, as it does at a pause or a restart of the server. Another `Run` must take over. */
  isCut = false;
  readonly #envd: EnvdClient;
  readonly #container: Container;
  readonly #graceMs: number;
  readonly #onChange: () => void;
  readonly #disposed = new AbortController();
  readonly #signal: AbortSignal;
  readonly #over = Promise.withResolvers<void>();
  #whyStopped: string | undefined;

  constructor(envd: EnvdClient, pod: Pod, signal: AbortSignal, onChange: () => void) {
    this.#envd = envd;
    this.#container = pod.container;
    this.#graceMs = 1000 * pod.terminationGracePeriodSeconds;
    this.#onChange = onChange;
    this.#signal = AbortSignal.any([signal, this.#disposed.signal]);
  }

  /** Follows the process that was recorded, or else any that runs as the container. False if there is none. */
  async attach(pid: number | undefined): Promise<boolean> {
    const selector =
      pid === undefined ? ({ case: "tag", value: TAG } as const) : ({ case: "pid", value: pid } as const);
    try {
      await this.#follow(this.#envd.processes.connect({ process: { selector } }, { signal: this.#signal }));
    } catch (error) {
      if (!hasCode(error, Code.NotFound)) throw error;
      if (pid === undefined) return false;
      this.pid = pid;
      this.exit = { code: VANISHED, message: "The command ended while nothing watched it." };
    }
    return true;
  }

  async start([cmd, ...args]: readonly string[], environment: Environment): Promise<void> {
    const { stdin, tty } = this.#container;
    const process = { cmd, args, envs: Object.fromEntries(environment) };
    const request = { process, tag: TAG, stdin, pty: tty ? {} : undefined };
    try {
      await this.#follow(this.#envd.processes.start(request, { signal: this.#signal }));
    } catch (error) {
      if (!hasCode(error, Code.InvalidArgument, Code.PermissionDenied)) throw error;
      this.exit = { code: CANNOT_START, message: error.rawMessage };
    }
  }

  /** One that was ready under an earlier `Run` stays so until a probe says otherwise. */
  probe(startedAt: number, wasReady: boolean): void {
    const { startupProbe, readinessProbe, livenessProbe } = this.#container;
    const verdicts = (probe: typeof startupProbe): AsyncIterable<boolean> | boolean[] =>
      probe ? verdictsOf(this.#envd, this.#container, probe, startedAt, this.#signal) : [true];
    const watchReadiness = async (): Promise<void> => {
      for await (const passes of verdicts(readinessProbe)) this.#setReady(passes);
    };
    const watchLiveness = async (): Promise<void> => {
      for await (const passes of verdicts(livenessProbe)) if (!passes) await this.stop("The liveness probe failed.");
    };
    const watch = async (): Promise<void> => {
      for await (const passes of verdicts(wasReady ? undefined : startupProbe)) {
        if (passes) break;
        await this.stop("The startup probe failed.");
      }
      await Promise.all([watchReadiness(), watchLiveness()]);
    };
    this.ready = wasReady || !(startupProbe || readinessProbe);
    watch().catch(() => this.#end());
  }

  /** Asks the command to end, and kills it after its grace period. */
  async stop(why?: string): Promise<void> {
    const { pid } = this;
    if (pid === undefined || this.exit || this.isCut) return;
    this.#whyStopped = why;
    const send = (signal: Signal): Promise<unknown> =>
      this.#envd.processes
        .sendSignal({ process: { selector: { case: "pid", value: pid } }, signal }, { signal: this.#signal })
        .catch(() => {});
    void send(Signal.SIGTERM);
    await Promise.race([this.#over.promise, sleep(this.#graceMs, undefined, { signal: this.#signal }).catch(() => {})]);
    if (!this.exit) void send(Signal.SIGKILL);
  }

  [Symbol.dispose](): void {
    this.#disposed.abort();
    this.#envd[Symbol.dispose]();
  }

  async #follow(stream: AsyncIterable<EventResponse>): Promise<void> {
    const events = stream[Symbol.asyncIterator]();
    const { done, value } = await events.next();
    const first = done ? undefined : value.event?.event;
    if (first?.case !== "start") throw new ConnectError("The server named no process.", Code.Unavailable);
    this.pid = first.value.pid;
    this.#awaitExit(events).then(
      (exit) => this.#end(exit),
      () => this.#end(),
    );
  }

  async #awaitExit(events: Events): Promise<Exit | undefined> {
    let tail = Buffer.alloc(0);
    for (let next = await events.next(); !next.done; next = await events.next()) {
      const event = next.value.event?.event;
      if (event?.case === "end") {
        const code = exitCodeOf(event.value);
        const wantsTail = code !== 0 && this.#container.terminationMessagePolicy === "FallbackToLogsOnError";
        return { code, message: this.#whyStopped ?? (wantsTail ? `${tail}`.trim() : undefined) };
      }
      const output = event?.case === "data" ? event.value.output.value : undefined;
      if (!output) continue;
      tail = Buffer.concat([tail, output.subarray(-TAIL_BYTES)]).subarray(-TAIL_BYTES);
      await sleep(output.length / OUTPUT_BYTES_PER_MS);
    }
    return undefined;
  }

  #setReady(ready: boolean): void {
    if (ready === this.ready) return;
    this.ready = ready;
    this.#onChange();
  }

  #end(exit?: Exit): void {
    this.#over.resolve();
    if (this.#signal.aborted || this.exit) return;
    this.exit = exit;
    this.isCut = !exit;
    this[Symbol.dispose]();
    this.#onChange();
  }
}
