// The server's clocks jump, so every timer on a stream's way fires: Varve's, Node's and the libraries'.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { mkdtempDisposable, rename, writeFile } from "node:fs/promises";
import { get } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { expect, onTestFinished, test } from "vitest";
import { eventually } from "../../../../test/support/guests.ts";
import { VARVE } from "../../../../test/support/run.ts";
import { TestServer } from "../../../../test/support/server.ts";
import { EnvdClient } from "../../src/envd/client.ts";
import { createSubject, routing } from "./support.ts";

const LIBRARY = "/usr/lib/x86_64-linux-gnu/faketime/libfaketimeMT.so.1";
const HOUR_MS = 3600_000;

/** Takes two requests, and answers them once its input ends. */
const SLOW_SERVER = `python -Sc '
import socket, sys
listener = socket.create_server(("127.0.0.1", 7000)); print(flush=True)
clients = [listener.accept()[0] for _ in range(2)]
for client in clients: client.recv(9999)
sys.stdin.read()
for client in clients: client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\nlate")'`;

test("a day of silence ends no command, input, watch, tunnel or proxied request", async ({ skip }) => {
  skip(!existsSync(LIBRARY) && process.env.CI !== "true", "libfaketime is missing. 'npm test' installs it.");
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-day-"));
  const clock = join(directory.path, "clock");
  const setClock = async (hours: number): Promise<void> => {
    await writeFile(`${clock}.new`, `+${hours}h\n`);
    await rename(`${clock}.new`, clock);
  };
  await setClock(0);
  const faked = { LD_PRELOAD: LIBRARY, FAKETIME_TIMESTAMP_FILE: clock, FAKETIME_NO_CACHE: "1" };
  const env = {};
  await using server = await TestServer.start({ env });
  const { sandbox, accessToken, headers } = await createSubject(server, { timeoutMs: 48 * HOUR_MS });
  // The VM and the block daemon keep the real time.
  Object.assign(env, faked);
  await server.crashAndRestart();

  const silent = await sandbox.commands.run(SLOW_SERVER, { background: true, stdin: true, timeoutMs: 0 });
  await eventually(() => expect(silent.stdout).toBe("\n"));
  const proxied = once(get(server.url, { headers: routing(sandbox, 7000) }), "response");
  using envd = new EnvdClient({ url: new URL(server.url), sandboxId: sandbox.sandboxId, accessToken });
  const tunnel = await envd.openTunnel(7000);
  tunnel.write("hello");
  const changed = Promise.withResolvers<string>();
  await sandbox.files.watchDir("/tmp", ({ name }) => changed.resolve(name), { timeoutMs: 0 });
  const cli = spawn(VARVE, ["exec", sandbox.sandboxId, "cat"], { env: { ...process.env, ...server.env, ...faked } });
  onTestFinished(() => void cli.kill("SIGKILL"));
  cli.stdin.write("before\n");
  await once(cli.stdout, "data");
  const typed = await sandbox.commands.run("head -n 2", { background: true, stdin: true, timeoutMs: 0 });
  const nextDay = Promise.withResolvers<void>();
  async function* keys() {
    const input = (line: string) =>
      ({ event: { case: "data", value: { input: { input: { case: "stdin", value: Buffer.from(line) } } } } }) as const;
    yield { event: { case: "start", value: { process: { selector: { case: "pid", value: typed.pid } } } } } as const;
    yield input("today\n");
    await nextDay.promise;
    yield input("tomorrow\n");
  }
  const typing = envd.processes.streamInput(keys());
  // This one must be cut, or the jumps prove nothing.
  const stalled = get(`${server.url}/files?path=x`, { method: "POST", headers: { ...headers, "content-length": 9 } });
  const cut = once(stalled, "error");
  await sandbox.commands.list();

  for (const hours of [1, 2, 13, 25]) {
    await setClock(hours);
    // A request wakes the server's event loop.
    const [reply] = await once(get(`${server.url}/health`, { agent: false }), "response");
    expect(Date.parse(reply.resume().headers.date)).toBeGreaterThan(Date.now() + (hours - 1.5) * HOUR_MS);
  }
  await cut;

  nextDay.resolve();
  await typing;
  expect((await typed.wait()).stdout).toBe("today\ntomorrow\n");
  const [rest, exited] = [text(cli.stdout), once(cli, "exit")];
  cli.stdin.end("after\n");
  expect([await rest, (await exited)[0]]).toEqual(["after\n", 0]);
  await envd.filesystem.makeDir({ path: "/tmp/new" });
  expect(await changed.promise).toBe("new");
  await envd.processes.closeStdin({ process: { selector: { case: "pid", value: silent.pid } } });
  expect((await silent.wait()).exitCode).toBe(0);
  expect([await text((await proxied)[0]), await text(tunnel)]).toEqual(["late", expect.stringMatching(/late$/)]);
});
