import { truncate } from "node:fs/promises";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { BlockDaemon } from "@varve/ublk";
import { Sandbox } from "e2b";
import { expect, test } from "vitest";
import { askKeeper, eventually, sh, startKeeper } from "./support/guests.ts";
import { vmsOf } from "./support/leftovers.ts";
import { TestServer } from "./support/server.ts";

async function withKeeper(server: TestServer): Promise<Sandbox> {
  const sandbox = await Sandbox.create({ ...server.sdk, timeoutMs: 900_000 });
  await startKeeper(sandbox);
  await askKeeper(sandbox, "put a 1");
  return sandbox;
}

test("a command's output and exit status wait for a client that a restart cut off", async () => {
  await using server = await TestServer.start();
  const sandbox = await Sandbox.create(server.sdk);
  const started = Promise.withResolvers<void>();
  const options = { background: true, timeoutMs: 0, onStdout: () => started.resolve() } as const;
  const command = await sandbox.commands.run("echo before; sleep 1; seq 3; exit 7", options);
  const cut = command.wait().catch((error) => error);
  await started.promise;
  // The guest waits, so that its output cannot come before the crash.
  const [{ pid }] = vmsOf(server.directory);
  process.kill(pid, "SIGSTOP");
  await server.signal("SIGKILL");
  process.kill(pid, "SIGCONT");
  await server.launch();
  expect(await cut).toBeInstanceOf(Error);
  await eventually(async () => expect(await sandbox.commands.list()).toEqual([]));
  const result = await (await sandbox.commands.connect(command.pid)).wait().catch((error) => error);
  expect(result).toMatchObject({ exitCode: 7, stdout: expect.stringMatching(/1\n2\n3\n$/) });
});

test("the server starts a dead block daemon again, and guests notice nothing", async () => {
  await using server = await TestServer.start();
  const sandbox = await withKeeper(server);
  await sh(sandbox, "echo kept >note; sync");
  {
    await using daemon = await BlockDaemon.start({ directory: join(server.directory, "block") });
    const { pid } = await daemon.statistics();
    await daemon[Symbol.asyncDispose]();
    process.kill(pid, "SIGKILL");
  }
  expect(await sh(sandbox, "sudo sysctl -q vm.drop_caches=3; cat note")).toBe("kept");
  await sandbox.pause();
  expect(await askKeeper(await sandbox.connect())).toBe("a=1");
});

test("a VM that dies while the server is down is reported, and its last pause is kept", async () => {
  await using server = await TestServer.start({ args: ["--pool-size", "1"] });
  const sandbox = await withKeeper(server);
  await sandbox.pause();
  await askKeeper(await sandbox.connect(), "put b 2");
  await server.signal("SIGKILL");
  for (const { pid } of vmsOf(server.directory)) process.kill(pid, "SIGKILL");
  await eventually(() => expect(vmsOf(server.directory)).toEqual([]));

  await server.launch(["--pool-size", "0"]);
  expect(await server.footprint()).toEqual({ vms: 0, devices: 0, folders: 0 });
  const name = `lost-${sandbox.sandboxId}`;
  expect((await server.cli(["resume", sandbox.sandboxId])).stderr).toMatch(
    new RegExp(`ended while the server was down.*${name}`),
  );
  expect(await askKeeper(await Sandbox.create(name, server.sdk))).toBe("a=1");
});

test("after a power loss a synced capture is whole, and a half-synced one is never served", async () => {
  await using server = await TestServer.start();
  const [safe, torn] = await Promise.all([withKeeper(server), withKeeper(server)]);
  await server.varve("pause", safe.sandboxId, "--wait");
  await torn.pause();
  await server.signal("SIGKILL");

  // What a power loss before the second sync leaves: another boot, no marks of that sync, and files cut short.
  {
    using records = new DatabaseSync(join(server.directory, "records.sqlite"));
    records.exec("update meta set value = 'another boot' where key = 'bootId'");
    const sql = "update snapshots set durability = 'captured', offered = 0 where sandbox_id = ? returning content";
    const layer = JSON.parse(String(records.prepare(sql).get(torn.sandboxId)?.content)).memory.layers.at(-1);
    records.prepare("update blobs set synced = 0, stored = 0 where id = ?").run(layer);
    records.exec("update blobs set synced = 0 where stored");
    for (const { id } of records.prepare("select id from blobs where not synced and local_bytes > 0").all()) {
      await truncate(join(server.directory, "blobs", String(id)), 5000);
    }
  }
  await server.launch();
  expect(await askKeeper(await safe.connect())).toBe("a=1");
  expect((await server.cli(["resume", torn.sandboxId])).stderr).toMatch(
    /went down before its pause had reached the disk/,
  );
});
