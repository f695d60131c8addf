import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import type { Safety } from "@varve/runtime";
import { Sandbox } from "e2b";
import { output } from "../../test/support/run.ts";
import { type ServerOptions, TestServer } from "../../test/support/server.ts";
import type { BenchContext } from "../row.ts";
import { type PlainSnapshot, startBareVm, toPlainFiles } from "./bare-vm.ts";

/** The server's own default. Test servers have none. */
const POOL_SIZE = "2";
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

  static async start(context: BenchContext, options: ServerOptions = {}): Promise<Rig> {
    const server = context.cleanup.use(await TestServer.start({ args: ["--pool-size", POOL_SIZE], ...options }));
    context.note(/Guests run in [^"]*/.exec(server.log)?.[0] ?? "");
    return new Rig(server, context);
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
