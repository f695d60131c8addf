import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdirSync, renameSync, statfsSync, writeFileSync } from "node:fs";
import { Socket } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { pipeline } from "node:stream/promises";
import { setTimeout } from "node:timers/promises";
import { NetworkNamespace } from "@varve/native";
import { messageOf } from "@varve/native/portable";
import type { Logger } from "pino";
import { diskIsFull, RuntimeError, storageFull } from "../errors.ts";
import { Routing } from "../network/routing.ts";
import { discardCopies, type Export, hasPendingUploads, LISTING_MS, rcloneCommand } from "./rclone.ts";

export const EXPORT_FILE = "export.json";
export const EXPORT_VERSION = 1;
const IDLE_MS = 60_000;
const UPLOADS_MS = 10_000;
const UPLOADS_POLL_MS = 200;
const ROOM_BYTES_MIN = 16 * 2 ** 20;
const ROOM_POLL_MS = 200;
const WARNING_INTERVAL_MS = 10_000;

/** A port on the loopback of a namespace. */
interface Endpoint {
  readonly namespace: NetworkNamespace;
  readonly port: number;
}

/** Opens the way to a process that listens in a network namespace of its own. */
async function namespaceOf({ pid }: ChildProcess): Promise<NetworkNamespace> {
  const namespace = new NetworkNamespace(`/proc/${pid}/ns/net`);
  await using routing = new Routing(namespace);
  await routing.raiseLoopback();
  return namespace;
}

interface Running {
  readonly child: ChildProcess;
  readonly endpoint: Promise<Endpoint>;
  readonly closed: Promise<unknown>;
}

/** The NFS server of one export. It runs while guests are connected or it has writes to pass on, and restarts on demand. */
export class ExportServer implements AsyncDisposable {
  readonly #folder: string;
  readonly #export: Export;
  readonly #logger: Logger;
  #running: Running | undefined;
  #connections = 0;
  #usedAt = 0;
  #warnedAt = 0;
  #stopped = false;

  constructor(folder: string, served: Export, logger: Logger) {
    this.#folder = folder;
    this.#export = served;
    this.#logger = logger;
  }

  get isRunning(): boolean {
    return this.#running !== undefined;
  }

  async start(): Promise<Endpoint> {
    if (this.#stopped) throw new RuntimeError("SHUTTING_DOWN", "The server is shutting down.");
    this.#usedAt = Date.now();
    try {
      this.#running ??= this.#spawn();
    } catch (error) {
      throw storageFull(error, this.#folder) ?? error;
    }
    return await this.#running.endpoint;
  }

  /** A guest whose connection fails makes another. */
  async serve(guest: Socket): Promise<void> {
    this.#connections++;
    try {
      const { namespace, port } = await this.start();
      const fd = namespace.connect("127.0.0.1", port);
      const server = new Socket({ fd, readable: true, writable: true }).setNoDelay();
      await pipeline(guest, (requests) => this.#whileThereIsRoom(requests, guest), server, guest).catch(() => {});
      server.destroy();
    } catch (error) {
      this.#warn(messageOf(error));
    } finally {
      guest.destroy();
      this.#connections--;
      this.#usedAt = Date.now();
    }
  }

  /** Also brings back a process that died with writes in its cache. It does not wait for that, since S3 may be silent. */
  async tend(): Promise<void> {
    if (await hasPendingUploads(this.#folder)) this.start().catch((error) => this.#warn(messageOf(error)));
    else if (this.#isIdle()) await this.#retire();
  }

  /** What it cannot pass on in time stays in its cache for the next server. */
  async [Symbol.asyncDispose](): Promise<void> {
    this.#stopped = true;
    await this.#awaitUploads();
    this.#running?.child.kill("SIGTERM");
    await this.#running?.closed;
  }

  #isIdle(): boolean {
    return this.#connections === 0 && Date.now() - this.#usedAt > IDLE_MS;
  }

  async #retire(): Promise<void> {
    this.#running?.child.kill("SIGKILL");
    await this.#running?.closed;
    if (this.#isIdle()) await discardCopies(this.#folder);
  }

  /** On a full disk rclone drops what it has yet to pass on of each file that is opened. So guests wait, as for their disks. */
  async *#whileThereIsRoom(requests: AsyncIterable<Buffer>, guest: Socket): AsyncGenerator<Buffer> {
    for await (const request of requests) {
      while (this.#lacksRoom()) {
        if (guest.destroyed) return;
        this.#warn(`its guests wait for space. ${diskIsFull(this.#folder, undefined).message}`);
        await setTimeout(ROOM_POLL_MS);
      }
      if (this.#stopped) return;
      yield request;
    }
  }

  #lacksRoom(): boolean {
    const { bavail, bsize } = statfsSync(this.#folder);
    return bavail * bsize < ROOM_BYTES_MIN;
  }

  async #awaitUploads(): Promise<void> {
    const deadline = Date.now() + UPLOADS_MS;
    while (this.#running && Date.now() < deadline && (await hasPendingUploads(this.#folder)))
      await setTimeout(UPLOADS_POLL_MS);
  }

  /**
   * When rclone has passed on a write that it found in its cache, it shows the file's older size until it lists the
   * directory again. So guests wait for both.
   */
  async #recover(): Promise<void> {
    await this.#awaitUploads();
    await setTimeout(LISTING_MS);
  }

  #spawn(): Running {
    mkdirSync(this.#folder, { recursive: true });
    const record = join(this.#folder, EXPORT_FILE);
    if (!existsSync(record)) {
      writeFileSync(`${record}.new`, JSON.stringify({ version: EXPORT_VERSION, ...this.#export }), { flush: true });
      renameSync(`${record}.new`, record);
    }
    const { argv, env, isolated } = rcloneCommand(this.#folder, this.#export);
    const hasLeftovers = hasPendingUploads(this.#folder).catch(() => true);
    // In a session of its own, so that Ctrl-C at the server's terminal leaves it time to finish.
    const child = spawn(argv[0], argv.slice(1), { env, detached: true, stdio: ["ignore", "ignore", "pipe"] });
    const port = Promise.withResolvers<number>();
    let lastWords = "";
    createInterface({ input: child.stderr }).on("line", (line) => {
      lastWords = line.slice(0, 1000);
      const announced = /NFS Server running at \S+:(\d+)/.exec(line);
      if (announced) port.resolve(Number(announced[1]));
      // It would go on without, and refuse every write for as long as it runs.
      else if (line.includes("Failed to create vfs cache")) port.reject(this.#failure(lastWords));
      else if (/ERROR : .*vfs cache/.test(line)) this.#warn(lastWords);
    });
    const closed = once(child, "close")
      .catch((error) => {
        lastWords = messageOf(error);
      })
      .then(() => {
        this.#running = undefined;
        port.reject(this.#failure(lastWords));
      });
    const endpoint = port.promise.then(async (port) => {
      if (await hasLeftovers) await this.#recover();
      if (this.#running?.child !== child) throw new RuntimeError("UNAVAILABLE", `rclone has ended: ${lastWords}`);
      return { port, namespace: isolated ? await namespaceOf(child) : new NetworkNamespace() };
    });
    // The next request starts another.
    endpoint.catch(() => child.kill("SIGKILL"));
    return { child, endpoint, closed };
  }

  #failure(lastWords: string): RuntimeError {
    const failure = new RuntimeError("UNAVAILABLE", `rclone could not serve the workspace: ${lastWords}`);
    return storageFull(failure, this.#folder) ?? failure;
  }

  #warn(problem: string): void {
    if (Date.now() - this.#warnedAt < WARNING_INTERVAL_MS) return;
    this.#warnedAt = Date.now();
    this.#logger.warn(`A shared workspace has a problem: ${problem}`);
  }
}
