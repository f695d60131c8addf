import { type ChildProcess, spawn } from "node:child_process";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { freePort } from "../../packages/oci-lazy/test/support/registry.ts";
import { end, output } from "./run.ts";
import { tool, untilHealthy, whyMissing } from "./tools.ts";

export const whyNoEtcd = (): string | undefined => whyMissing("etcd");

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
    const child = spawn(tool("etcd"), args, { env: {}, stdio: "ignore" });
    this.#child = child;
    await untilHealthy(child, `${this.url}/health`);
  }

  /** An outage, until the next `launch`. With `wipe`, that finds nothing. */
  async stop({ wipe = false } = {}): Promise<void> {
    await end(this.#child, "SIGKILL");
    if (wipe) await rm(join(this.#directory, "data"), { recursive: true, force: true });
  }

  etcdctl(...args: string[]): Promise<string> {
    return output(tool("etcdctl"), [`--endpoints=${this.url}`, ...args]);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.stop();
    await rm(this.#directory, { recursive: true, force: true });
  }
}
