import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { ProcessHandle } from "@varve/native";
import { codeOf } from "@varve/native/portable";
import type { DaemonOptions } from "../devices.ts";
import { DeviceError } from "../errors.ts";
import { prepareDirectory, reachDaemon } from "./launch.ts";
import { LOG_NAME, type Method, type Params, PROTOCOL_VERSION, type Result } from "./protocol.ts";
import { isOlderRelease } from "./release.ts";
import { Disconnected, Session } from "./session.ts";

/** A call under which the daemon dies this often is taken for the cause. */
const ATTEMPTS_MAX = 8;
const REVIVE_DELAY_MS_MAX = 10_000;
/** A daemon that has lived this long was not in a crash loop. */
const STABLE_MS = 10_000;

/** A connection that survives the daemon: it starts a new one, and repeats the calls that were cut off. */
export class Link {
  readonly #directory: string;
  #session: Promise<Session> | undefined;
  #closed = false;
  #reviveDelayMs = 0;

  private constructor(directory: string) {
    this.#directory = directory;
  }

  static async open(options: DaemonOptions): Promise<Link> {
    prepareDirectory(options);
    const link = new Link(options.directory);
    await using undo = new AsyncDisposableStack();
    undo.defer(() => link.close());
    const { version, release, cacheBytes, workers } = await link.call("hello", {});
    if (version > PROTOCOL_VERSION) {
      const problem = `The block daemon of ${options.directory} speaks protocol ${version}, and this client ${PROTOCOL_VERSION}.`;
      throw new DeviceError("DEVICE_VERSION", `${problem} Use the release that started the daemon.`);
    }
    const differs = cacheBytes !== (options.cacheBytes ?? cacheBytes) || workers !== (options.workers ?? workers);
    if (differs || version < PROTOCOL_VERSION || isOlderRelease(release)) await link.restart();
    undo.move();
    return link;
  }

  call<M extends Method>(method: M, params: Params<M>): Promise<Result<M>> {
    return this.#persist(async (session, repeated) => {
      try {
        return await session.call(method, params);
      } catch (error) {
        // The first attempt did it. The daemon itself makes the other methods safe to repeat.
        if (repeated && method === "detach" && codeOf(error) === "DEVICE_NOT_FOUND") return undefined as Result<M>;
        throw error;
      }
    });
  }

  /** An older client that is still open may be first to start the next daemon, which is then of its release. */
  async restart(): Promise<void> {
    for (let attempt = 0; attempt < ATTEMPTS_MAX; attempt++) {
      await this.#persist((session) => session.finish("exit"));
      const { version, release } = await this.call("hello", {});
      if (version >= PROTOCOL_VERSION && !isOlderRelease(release)) return;
    }
    const problem = `An older release keeps starting the block daemon of ${this.#directory}.`;
    throw new DeviceError("DEVICE_VERSION", `${problem} Stop its server first.`);
  }

  async shutdown(): Promise<void> {
    await this.#persist(async (session) => {
      using daemon = ProcessHandle.open((await session.call("hello", {})).pid);
      await session.finish("shutdown");
      await daemon?.exited;
    });
    await this.close();
  }

  async close(): Promise<void> {
    this.#closed = true;
    await (await this.#session?.catch(() => undefined))?.close();
  }

  async #persist<T>(work: (session: Session, repeated: boolean) => Promise<T>): Promise<T> {
    for (let attempt = 0; attempt < ATTEMPTS_MAX; attempt++) {
      try {
        return await work(await this.#connect(), attempt > 0);
      } catch (error) {
        if (!(error instanceof Disconnected)) throw error;
      }
    }
    const advice = `See ${join(this.#directory, LOG_NAME)}.`;
    throw new DeviceError("DEVICE_DAEMON_FAILED", `The block daemon died ${ATTEMPTS_MAX} times in one call. ${advice}`);
  }

  async #connect(): Promise<Session> {
    if (this.#closed) throw new DeviceError("DEVICE_DAEMON_FAILED", "This client of the block daemon is closed.");
    this.#session ??= reachDaemon(this.#directory).then(
      (socket) => this.#supervise(new Session(socket)),
      (error) => {
        this.#session = undefined;
        throw error;
      },
    );
    return this.#session;
  }

  #supervise(session: Session): Session {
    const startedAt = performance.now();
    session.ended.then((shutDown) => {
      this.#session = undefined;
      if (performance.now() - startedAt > STABLE_MS) this.#reviveDelayMs = 0;
      if (!shutDown) this.#revive();
    });
    return session;
  }

  /** Devices hang while there is no daemon, so this goes on trying, with no call to prompt it. */
  async #revive(): Promise<void> {
    while (!this.#closed) {
      await setTimeout(this.#reviveDelayMs, undefined, { ref: false });
      this.#reviveDelayMs = Math.min(REVIVE_DELAY_MS_MAX, 1.5 * this.#reviveDelayMs + 10);
      if (await this.#connect().catch(() => undefined)) return;
    }
  }
}
