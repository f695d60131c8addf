import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import type { Safety } from "@varve/runtime";
import { BlockDaemon } from "@varve/ublk";
import { Sandbox } from "e2b";
import { TestNetwork } from "../../test/support/network.ts";
import { output } from "../../test/support/run.ts";
import { type ServerOptions, TestServer } from "../../test/support/server.ts";
import type { BenchContext } from "../row.ts";
import { type PlainSnapshot, startBareVm, toPlainFiles } from "./bare-vm.ts";

/** The server's own default. Test servers have none. */
const POOL_ARGS = ["--pool-size", "2"];
/** Long enough for a pool to refill and for a killed VM's files to be freed. */
const SETTLE_MS = 500;
const POLL_MS = 50;
const SANDBOX_MS = 3600_000;

/** A server with its default settings, and what the sandbox benchmarks do with it. */
export class Rig {
  readonly server: TestServer;
  readonly #context: BenchContext;
  #plain: Promise<PlainSnapshot> | undefined;

  private constructor(server: TestServer, context: BenchContext) {
    this.server = server;
    this.#context = context;
  }

  /** Its guests have no network. */
  static async start(context: BenchContext, options: ServerOptions = {}): Promise<Rig> {
    return Rig.#around(await TestServer.start({ args: POOL_ARGS, ...options }), context);
  }

  /** Its guests have one, as users' do, inside a namespace that leads nowhere. */
  static async withNetwork(context: BenchContext): Promise<Rig> {
    const network = context.cleanup.use(await TestNetwork.start());
    return Rig.#around(await network.startServer({ args: POOL_ARGS }), context);
  }

  static async #around(server: TestServer, context: BenchContext): Promise<Rig> {
    context.cleanup.use(server);
    await using daemon = await BlockDaemon.start({ directory: join(server.directory, "block") });
    const [frontEnd] = (await daemon.statistics()).frontEnds;
    context.note(`${/Guests run in [^"]*/.exec(server.log)?.[0]} Disks are on ${frontEnd}.`);
    return new Rig(server, context);
  }

  async restart(): Promise<void> {
    await this.server.signal("SIGTERM");
    await this.server.launch();
    await setTimeout(4 * SETTLE_MS);
  }

  create(template = "base"): Promise<Sandbox> {
    return Sandbox.create(template, { ...this.server.sdk, timeoutMs: SANDBOX_MS });
  }

  /** Runs `work` on a new sandbox that has run one command, and kills it afterwards. */
  async withSandbox<T>(work: (sandbox: Sandbox) => Promise<T>): Promise<T> {
    const sandbox = await this.create();
    await using _kill = { [Symbol.asyncDispose]: async () => void (await sandbox.kill()) };
    await sandbox.commands.run("true");
    return await work(sandbox);
  }

  /** Keeps one round's background work out of the next one's figure. */
  async settle(): Promise<void> {
    if (!this.#context.small) await setTimeout(SETTLE_MS);
  }

  /** `path` is a snapshot's or a paused sandbox's. */
  async untilPublished(path: string): Promise<void> {
    for (;;) {
      const { safety } = (await (await this.server.request("GET", path)).json()) as { safety: Safety };
      if (safety.published) return;
      await setTimeout(POLL_MS);
    }
  }

  /** Frees a snapshot's files, and waits for the disk. */
  async discard(snapshotId: string): Promise<void> {
    await this.server.request("DELETE", `/templates/${snapshotId}`);
    await (await this.server.request("POST", "/varve/gc")).text();
    await output("sync", ["--file-system", this.server.directory]);
  }

  plainBase(): Promise<PlainSnapshot> {
    this.#plain ??= (async () => {
      const { snapshotID } = (await (await this.server.request("GET", "/snapshots/base")).json()) as {
        snapshotID: string;
      };
      const directory = join(this.#context.directory, "plain");
      await mkdir(directory);
      const plain = await toPlainFiles(join(this.server.directory, "repository"), snapshotID, directory);
      await (await startBareVm(plain))[Symbol.asyncDispose]();
      return plain;
    })();
    return this.#plain;
  }

  /** The bare VMM's time from its spawn to the agent's first answer, on `base` as plain cached files. */
  async floorMs(): Promise<number> {
    await using vm = await startBareVm(await this.plainBase());
    return vm.startMs;
  }
}
