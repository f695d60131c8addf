import { extname, join } from "node:path";
import { Worker } from "node:worker_threads";
import type { Logger } from "pino";
import type { Failure } from "../control/protocol.ts";
import { DeviceError } from "../errors.ts";
import type { Host, HostOptions } from "./worker/host.ts";
import type { HostedDevice } from "./worker/hosted-device.ts";

/** A worker's objects live briefly, and a larger nursery would only be more resident memory. */
const YOUNG_GENERATION_MB = 8;

export interface WorkerCall {
  readonly call: number;
  /** The device that is called. Without it, the host is. */
  readonly serial?: number;
  readonly method: string;
  readonly args: readonly unknown[];
}

export type WorkerMessage =
  { readonly call: number; readonly result?: unknown; readonly error?: Failure } | { readonly problem: string };

type Outcome<F> = F extends (...args: never[]) => infer R ? Promise<Awaited<R>> : never;
type Arguments<F> = F extends (...args: infer A) => unknown ? A : never;

/** The main thread's handle on a worker. An uncaught error there ends the daemon, whose successor recovers. */
export class DeviceWorker {
  /** The devices that it serves or is about to. */
  load = 0;
  readonly #worker: Worker;
  readonly #waiting = new Map<number, PromiseWithResolvers<unknown>>();
  #calls = 0;

  /** The thread starts to load its code now, and can be called once it has been given its options. */
  constructor() {
    this.#worker = new Worker(join(import.meta.dirname, "worker", `main${extname(import.meta.filename)}`), {
      resourceLimits: { maxYoungGenerationSizeMb: YOUNG_GENERATION_MB },
    });
  }

  configure(options: HostOptions, log: Logger): void {
    this.#worker.postMessage(options, [options.cache.port]);
    this.#worker.on("message", (message: WorkerMessage) => {
      if ("problem" in message) return log.error(message.problem);
      const waiter = this.#waiting.get(message.call);
      this.#waiting.delete(message.call);
      if (message.error) waiter?.reject(new DeviceError(message.error.code, message.error.message));
      else waiter?.resolve(message.result);
    });
  }

  host<M extends Exclude<keyof Host, "device">>(method: M, ...args: Arguments<Host[M]>): Outcome<Host[M]> {
    return this.#call(undefined, method, args) as Outcome<Host[M]>;
  }

  device<M extends keyof HostedDevice>(
    serial: number,
    method: M,
    ...args: Arguments<HostedDevice[M]>
  ): Outcome<HostedDevice[M]> {
    return this.#call(serial, method, args) as Outcome<HostedDevice[M]>;
  }

  #call(serial: number | undefined, method: string, args: readonly unknown[]): Promise<unknown> {
    const waiter = Promise.withResolvers<unknown>();
    const call: WorkerCall = { call: ++this.#calls, serial, method, args };
    this.#waiting.set(call.call, waiter);
    this.#worker.postMessage(call);
    return waiter.promise;
  }
}
