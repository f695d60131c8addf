import type { Duplex } from "node:stream";
import { environmentSharer } from "../apps/environment.ts";
import { startInit } from "../apps/init.ts";
import { offerModules } from "../apps/modules.ts";
import { type Account, Accounts, type AccountTable } from "./accounts.ts";
import { Batch } from "./batch.ts";
import { Channel } from "./channel.ts";
import { type ProcessDefaults, resolvePath } from "./defaults.ts";
import { GuestError } from "./errors.ts";
import { Files } from "./files.ts";
import { listHostname, prepareImage } from "./image-setup.ts";
import { SYS } from "./linux.ts";
import { freezeDisk, growDisk, reseed, setClock, setHostname, thawDisk } from "./machine.ts";
import { type GuestMetrics, Meter } from "./metrics.ts";
import { pointAtResolver, raiseNetwork } from "./network.ts";
import { Processes } from "./processes.ts";
import { dropCaches, startReclaim } from "./reclaim.ts";
import type { SpawnOptions } from "./spawn.ts";
import { type ConnectTcpOptions, Ports } from "./tcp.ts";

/** A hello that waited longer than this, as for a boot, carried a time that is too old. */
const CLOCK_SLACK_MS = 20;
const RUN_OUTPUT_BYTES_MAX = 16 << 20;

export interface ConnectOptions {
  readonly hostname: string;
  readonly defaults: ProcessDefaults;
  /** For a machine that starts from a snapshot, which others may start from too. */
  readonly reseed: boolean;
  /** Gives up waiting for the first answer. It has no effect after that. */
  readonly signal: AbortSignal;
}

export interface RunResult {
  readonly exitCode: number;
  readonly stdout: string;
  readonly stderr: string;
}

/** A user, with the guest's accounts as they are now. */
export interface GuestUser {
  readonly account: Account;
  readonly accounts: AccountTable;
  /** Empty means the working directory. `~` and relative paths start at the user's home. */
  resolvePath(path: string): string;
}

/** A connection to the agent of one VM. Whatever fails, fails with a `GuestError`. */
export class Guest {
  readonly defaults: ProcessDefaults;
  readonly processes: Processes;
  readonly files: Files;
  /** @internal */
  readonly channel: Channel;
  readonly #accounts: Accounts;
  readonly #meter: Meter;
  readonly #ports: Ports;
  readonly #hostname: string;
  readonly #shareEnvironment: (port: number) => Promise<void>;

  private constructor(channel: Channel, { defaults, hostname }: ConnectOptions) {
    this.defaults = defaults;
    this.channel = channel;
    this.#accounts = new Accounts(channel);
    this.#meter = new Meter(channel);
    this.#ports = new Ports(channel);
    this.#hostname = hostname;
    this.#shareEnvironment = environmentSharer(channel, defaults);
    this.files = new Files(channel);
    this.processes = new Processes(channel, this.#accounts, defaults, () => listHostname(channel, hostname));
  }

  /** Takes over the socket. The VM may be stopped or booting, or in the middle of a frame for an earlier host. */
  static async connect(socket: Duplex, options: ConnectOptions): Promise<Guest> {
    const { signal } = options;
    const channel = new Channel(socket);
    const abort = (): void => channel.close("The wait for the sandbox's agent was given up.");
    signal.addEventListener("abort", abort);
    try {
      signal.throwIfAborted();
      const batch = new Batch();
      setClock(batch);
      setHostname(batch, options.hostname);
      if (options.reseed) reseed(batch);
      const sentAt = performance.now();
      (await channel.greet(batch)).check();
      const guest = new Guest(channel, options);
      // These fail only with the connection, which `closed` reports. The clock is set before any later request runs.
      if (performance.now() - sentAt > CLOCK_SLACK_MS) guest.setClock().catch(() => {});
      // An earlier host may have died while it had the disk frozen. No snapshot is taken in that state.
      if (!options.reseed) guest.thawDisk().catch(() => {});
      return guest;
    } catch (error) {
      abort();
      throw signal.aborted ? signal.reason : error;
    } finally {
      signal.removeEventListener("abort", abort);
    }
  }

  /** Resolves when the connection is over, for whatever reason. */
  get closed(): Promise<void> {
    return this.channel.closed;
  }

  /** Ends every request and stream with `GUEST_CLOSED` and the reason's message. Processes run on. */
  close(reason: string | Error = "The connection to the sandbox was closed."): void {
    this.channel.close(reason);
  }

  async setClock(): Promise<void> {
    await this.#perform(setClock, true);
  }

  /** Writes everything out and holds all further writes, so that the disk alone is a clean file system. */
  async freezeDisk(): Promise<void> {
    await this.#perform(freezeDisk);
  }

  async thawDisk(): Promise<void> {
    // In order, because every worker may be waiting for the frozen disk.
    await this.#perform(thawDisk, true);
  }

  /** Grows the root file system to `bytes`, which the device must have. Asking for less than it has is `EINVAL`. */
  growDisk(bytes: number): Promise<void> {
    return growDisk(this.channel, bytes);
  }

  /** After each boot, once its drives are mounted. */
  async afterBoot(): Promise<void> {
    await this.#perform(raiseNetwork);
    await offerModules(this.channel);
    await startInit(this, this.channel, this.#hostname);
  }

  /** Once, after an image's first boot. It may be repeated. */
  async prepareTemplate(): Promise<void> {
    const { account } = await this.user();
    await prepareImage(this.channel, account, this.defaults);
    await listHostname(this.channel, this.#hostname);
    await pointAtResolver(this.channel);
    await this.#perform((batch) => batch.call(SYS.sync, []));
  }

  /** What is cached now is the template's, and is kept. From here on, cache that goes cold is given back to the host. */
  startReclaim(): Promise<void> {
    return startReclaim(this.channel);
  }

  dropCaches(): Promise<void> {
    return dropCaches(this.channel);
  }

  /** Spelled as in `ProcessDefaults`. With none, the default user. */
  async user(spelling?: string): Promise<GuestUser> {
    const accounts = await this.#accounts.current();
    const account = accounts.resolve(spelling || this.defaults.user);
    return { account, accounts, resolvePath: (path) => resolvePath(path, account, this.defaults) };
  }

  /** Runs a program to its end and collects its output, of which there may be 16 MiB. */
  async run(argv: readonly string[], options?: SpawnOptions): Promise<RunResult> {
    using process = await this.processes.spawn(argv, options);
    const output = { stdout: [] as Buffer[], stderr: [] as Buffer[] };
    let bytes = 0;
    for await (const event of process) {
      if (event.type === "exit") {
        const [stdout, stderr] = [output.stdout, output.stderr].map((chunks) => Buffer.concat(chunks).toString());
        return { exitCode: event.exitCode, stdout, stderr };
      }
      output[event.type === "stderr" ? "stderr" : "stdout"].push(event.data);
      bytes += event.data.length;
      if (bytes > RUN_OUTPUT_BYTES_MAX) break;
    }
    throw new GuestError("LIMIT_EXCEEDED", `'${argv[0]}' wrote more than 16 MiB. Spawn it and read as it runs.`);
  }

  metrics(): Promise<GuestMetrics> {
    return this.#meter.read();
  }

  /** Connects to a port on the guest's loopback. `ECONNREFUSED` means that nothing listens there. */
  async connectTcp(port: number, options?: ConnectTcpOptions): Promise<Duplex> {
    await this.#shareEnvironment(port);
    return this.#ports.connect(port, options);
  }

  async #perform(plan: (batch: Batch) => void, inOrder = false): Promise<void> {
    const batch = new Batch();
    plan(batch);
    await this.channel.run(batch, { inOrder });
  }
}
