import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { freePort } from "../../packages/oci-lazy/test/support/registry.ts";
import { output } from "./run.ts";

const TOOLS = join(process.env.VARVE_CACHE_DIR ?? "", "tools/bin");
const START_MS = 60_000;

/** Says why tests that need etcd cannot run, if they cannot. In CI that is a failure. */
export function whyNoEtcd(): string | undefined {
  if (existsSync(join(TOOLS, "etcd"))) return undefined;
  const reason = "etcd is missing. Install micromamba, and run 'npm test' again.";
  if (process.env.CI === "true") throw new Error(reason);
  return reason;
}

/** A real etcd of one member, on loopback. */
export class TestEtcd implements AsyncDisposable {
  readonly port: number;
  readonly #peerPort: number;
  readonly #directory: string;
  #child: ChildProcess | undefined;

  private constructor(directory: string, port: number, peerPort: number) {
    this.#directory = directory;
    this.port = port;
    this.#peerPort = peerPort;
  }

  static async start(): Promise<TestEtcd> {
    await using undo = new AsyncDisposableStack();
    const etcd = undo.use(
      new TestEtcd(await mkdtemp(join(tmpdir(), "varve-etcd-")), await freePort(), await freePort()),
    );
    await etcd.launch();
    undo.move();
    return etcd;
  }

  get url(): string {
    return `http://127.0.0.1:${this.port}`;
  }

  /** `changes` are flags for this launch. `url` must stay among its addresses. */
  async launch(changes: Record<string, string> = {}): Promise<void> {
    const peer = `http://127.0.0.1:${this.#peerPort}`;
    const flags = {
      "data-dir": join(this.#directory, "data"),
      "listen-client-urls": this.url,
      "advertise-client-urls": this.url,
      "listen-peer-urls": peer,
      "initial-advertise-peer-urls": peer,
      "initial-cluster": `default=${peer}`,
      "heartbeat-interval": 20,
      "election-timeout": 200,
      ...changes,
    };
    const args = Object.entries(flags).map(([name, value]) => `--${name}=${value}`);
    const child = spawn(join(TOOLS, "etcd"), args, { env: {}, stdio: "ignore" });
    this.#child = child;
    for (
      const startedAt = Date.now();
      child.exitCode === null && Date.now() - startedAt < START_MS;
      await setTimeout(25)
    ) {
      if ((await fetch(`${this.url}/health`).catch(() => undefined))?.ok) return;
    }
    throw new Error("etcd did not start.");
  }

  /** An outage, until the next `launch`. With `wipe`, that finds nothing. */
  async stop({ wipe = false } = {}): Promise<void> {
    const child = this.#child;
    if (child?.exitCode === null && child.signalCode === null) {
      child.kill("SIGKILL");
      await once(child, "exit");
    }
    if (wipe) await rm(join(this.#directory, "data"), { recursive: true, force: true });
  }

  etcdctl(...args: string[]): Promise<string> {
    return output(join(TOOLS, "etcdctl"), [`--endpoints=${this.url}`, ...args]);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.stop();
    await rm(this.#directory, { recursive: true, force: true });
  }
}
