import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempDisposable, writeFile } from "node:fs/promises";
import { type AddressInfo, connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";

export interface Registry extends AsyncDisposable {
  readonly port: number;
  /** `127.0.0.1:PORT` */
  readonly host: string;
  readonly storage: string;
}

export async function freePort(): Promise<number> {
  await using server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  return (server.address() as AddressInfo).port;
}

function accepts(port: number): Promise<boolean> {
  return new Promise((resolve) => {
    const socket = connect(port, "127.0.0.1", () => resolve(Boolean(socket.destroy()))).on("error", () =>
      resolve(false),
    );
  });
}

/** Starts Debian's `docker-registry` on loopback. `auth` and `tls` are those sections of its configuration. */
export async function startRegistry(
  options: { auth?: object; tls?: object; storage?: string } = {},
): Promise<Registry> {
  await using undo = new AsyncDisposableStack();
  const directory = undo.use(await mkdtempDisposable(join(tmpdir(), "varve-registry-"))).path;
  const storage = options.storage ?? join(directory, "storage");
  const port = await freePort();
  const host = `127.0.0.1:${port}`;
  const config = {
    version: "0.1",
    log: { level: "error", accesslog: { disabled: true } },
    storage: { filesystem: { rootdirectory: storage } },
    http: { addr: host, secret: "test", relativeurls: true, tls: options.tls },
    auth: options.auth,
  };
  await writeFile(join(directory, "config.yml"), JSON.stringify(config));
  const env = { PATH: process.env.PATH, OTEL_TRACES_EXPORTER: "none" };
  const child = spawn("docker-registry", ["serve", join(directory, "config.yml")], { env, stdio: "ignore" });
  await once(child, "spawn");
  const exited = once(child, "exit");
  undo.defer(async () => {
    child.kill("SIGKILL");
    await exited;
  });
  while (!(await accepts(port))) {
    if (child.exitCode !== null) throw new Error(`docker-registry ended with status ${child.exitCode}.`);
    await setTimeout(20);
  }
  const cleanup = undo.move();
  return { port, host, storage, [Symbol.asyncDispose]: () => cleanup.disposeAsync() };
}
