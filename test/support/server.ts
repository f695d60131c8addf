import { type ChildProcess, spawn } from "node:child_process";
import { randomBytes, randomUUID } from "node:crypto";
import { once } from "node:events";
import { mkdir, mkdtemp, open, readdir, readFile, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { lock } from "@varve/native";
import type { Runtime } from "@varve/runtime";
import { BlockDaemon } from "@varve/ublk";
import { mountsUnder, processesOf, vmsOf } from "./leftovers.ts";
import { end, type Outcome, output, type RunOptions, run, VARVE } from "./run.ts";

export interface ServerOptions {
  /** For `varve serve`. Warm pools are off unless these set a size. */
  readonly args?: readonly string[];
  readonly env?: Record<string, string | undefined>;
  /** Comes before the command, as to enter a network namespace. Only there may `args` turn the network on. */
  readonly launcher?: readonly string[];
  /** By default a new one, which is removed afterwards. */
  readonly directory?: string;
  /** Whether its default repository starts with `base`. Otherwise it builds that, or finds it. */
  readonly seeded?: boolean;
}

/** The seed is brought up to date once in each of Vitest's runs, or else once in each process. */
const RUN = process.env.VARVE_TEST_RUN ?? randomUUID();

/** Most tests never need it, and it takes a second to load. */
async function openRuntime(dataDirectory: string): Promise<Runtime> {
  return (await import("@varve/runtime")).Runtime.open({ dataDirectory, poolSize: 0 });
}

/** Copies a repository that has only `base` to `destination`. Its files are links: replace them, never change them. */
export async function seedRepository(destination: string): Promise<void> {
  const seed = join(process.env.VARVE_CACHE_DIR ?? tmpdir(), "test-seed");
  await using guard = await open(`${seed}.lock`, "w");
  await lock(guard.fd);
  if ((await readFile(`${seed}.run`, "utf8").catch(() => "")) !== RUN) {
    await using runtime = await openRuntime(seed);
    await runtime.prepareBase();
    await runtime.collect();
    await writeFile(`${seed}.run`, RUN);
  }
  await mkdir(destination, { recursive: true });
  const copy = ["-a", "--remove-destination", `${seed}/repository/.`, destination];
  await output("cp", ["-l", ...copy]).catch(() => output("cp", copy));
  await rm(join(destination, "holds"), { recursive: true, force: true });
}

/** A real `varve serve` on loopback. Disposal fails if it leaves a process or a mount behind. */
export class TestServer implements AsyncDisposable {
  readonly directory: string;
  readonly apiKey = `e2b_${randomBytes(20).toString("hex")}`;
  /** Its standard error, through every restart. */
  log = "";
  port = 0;
  readonly #options: ServerOptions;
  #child: ChildProcess | undefined;

  private constructor(directory: string, options: ServerOptions) {
    this.directory = directory;
    this.#options = options;
  }

  static async start(options: ServerOptions = {}): Promise<TestServer> {
    await using undo = new AsyncDisposableStack();
    const server = undo.use(
      new TestServer(options.directory ?? (await mkdtemp(join(tmpdir(), "varve-server-"))), options),
    );
    if (options.seeded ?? true) await seedRepository(join(server.directory, "repository"));
    await server.launch();
    undo.move();
    return server;
  }

  get url(): string {
    return `http://127.0.0.1:${this.port}`;
  }

  get pid(): number {
    return this.#child?.pid ?? 0;
  }

  /** For the SDK's calls. */
  get sdk(): { apiKey: string; apiUrl: string; sandboxUrl: string; domain: string } {
    return { apiKey: this.apiKey, apiUrl: this.url, sandboxUrl: this.url, domain: `localhost:${this.port}` };
  }

  /** For other processes. */
  get env(): Record<string, string> {
    const { apiKey, domain } = this.sdk;
    const urls = ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL", "VARVE_URL"].map((name) => [name, this.url]);
    return { ...Object.fromEntries(urls), E2B_DOMAIN: domain, E2B_API_KEY: apiKey, VARVE_API_KEY: apiKey };
  }

  /** Starts the process, on the port that it had before, and waits until it is ready. */
  async launch(extraArgs: readonly string[] = []): Promise<void> {
    const args = ["serve", "--data-dir", this.directory, "--port", `${this.port}`, "--pool-size", "0"];
    const [program, ...rest] = [...(this.#options.launcher ?? []), VARVE, ...args, ...(this.#options.args ?? [])];
    const child = spawn(program, [...rest, ...extraArgs], {
      env: { ...process.env, VARVE_NETWORK: "none", ...this.#options.env, VARVE_API_KEY: this.apiKey },
      stdio: ["ignore", "pipe", "pipe"],
    });
    this.#child = child;
    const closed = once(child, "close");
    child.stderr.setEncoding("utf8").on("data", (text: string) => {
      this.log += text;
    });
    for await (const line of createInterface({ input: child.stdout })) {
      const port = /^export VARVE_URL=.*:(\d+)$/.exec(line)?.[1];
      if (port === undefined) continue;
      this.port = Number(port);
      // An SDK call that a test leaves without options must never fall back on E2B's cloud.
      for (const [name, value] of Object.entries(this.env)) if (name.startsWith("E2B_")) process.env[name] = value;
      child.stdout.resume();
      return;
    }
    await closed;
    throw new Error(`The server did not start:\n${this.log}`);
  }

  /** Gives the exit status. */
  async signal(signal: NodeJS.Signals): Promise<number | null> {
    const child = this.#child;
    await end(child, signal);
    return child?.exitCode ?? null;
  }

  async crashAndRestart(): Promise<void> {
    await this.signal("SIGKILL");
    await this.launch();
  }

  /** Runs a client command against it. */
  cli(args: readonly string[], options: RunOptions = {}): Promise<Outcome> {
    return run(VARVE, args, { ...options, env: { ...this.env, ...options.env } });
  }

  /** Gives the trimmed output of a client command that must succeed. */
  varve(...args: string[]): Promise<string> {
    return output(VARVE, args, { env: this.env });
  }

  request(method: string, path: string, body?: unknown): Promise<Response> {
    const headers = { "x-api-key": this.apiKey, ...(body !== undefined && { "content-type": "application/json" }) };
    return fetch(this.url + path, { method, headers, body: body === undefined ? undefined : JSON.stringify(body) });
  }

  /** Gives the body of a request that must succeed. */
  async get(path: string): Promise<ReturnType<typeof JSON.parse>> {
    const response = await this.request("GET", path);
    if (!response.ok) throw new Error(`GET ${path}: ${await response.text()}`);
    return response.json();
  }

  async killAll(): Promise<void> {
    for (let more = true; more; ) {
      const page: { sandboxID: string }[] = await this.get("/v2/sandboxes");
      await Promise.all(page.map(({ sandboxID }) => this.request("DELETE", `/sandboxes/${sandboxID}`)));
      more = page.length === 100;
    }
  }

  /** What its sandboxes and pools take from the host. */
  async footprint(): Promise<{ vms: number; devices: number; folders: number }> {
    await using daemon = await BlockDaemon.start({ directory: join(this.directory, "block") });
    const folders = await readdir(join(this.directory, "machines"));
    return { vms: vmsOf(this.directory).length, devices: (await daemon.list()).length, folders: folders.length };
  }

  async [Symbol.asyncDispose](): Promise<void> {
    // With a network, only a server in its own namespace can take its links down.
    if (this.#options.launcher && this.#child?.exitCode === null && !this.#child.signalCode)
      await this.killAll().catch(() => {});
    await this.signal("SIGTERM");
    if (processesOf(this.directory).length + mountsUnder(this.directory).length > 0) {
      await using runtime = await openRuntime(this.directory);
      await Promise.all(runtime.sandboxes.list({ state: "running" }).map(({ id }) => runtime.sandboxes.kill(id)));
    }
    const left = [...processesOf(this.directory).map(({ command }) => command), ...mountsUnder(this.directory)];
    if (left.length > 0) throw new Error(`The server left behind:\n${left.join("\n")}\n${this.log}`);
    if (!this.#options.directory) await rm(this.directory, { recursive: true, force: true });
  }
}
