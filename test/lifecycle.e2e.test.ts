import { setTimeout } from "node:timers/promises";
import { Sandbox } from "e2b";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { askKeeper, eventually, forkOf, sh, startKeeper } from "./support/guests.ts";
import { vmsOf } from "./support/leftovers.ts";
import { TestServer } from "./support/server.ts";

const MIB = 2 ** 20;

let server: TestServer;
beforeAll(async () => {
  server = await TestServer.start();
});
afterEach(() => server.killAll());
afterAll(() => server[Symbol.asyncDispose]());

const create = (options = {}) => Sandbox.create({ ...server.sdk, timeoutMs: 900_000, ...options });
const stateOf = async (sandbox: Sandbox) => (await sandbox.getInfo()).state;

test("processes, open files, terminals and memory carry on after a resume and in every child", async () => {
  const parent = await create({ envs: { KEPT: "yes" }, metadata: { run: "7" } });
  await startKeeper(parent);
  await askKeeper(parent, "put a 1");
  const holder = "exec 3<>held; echo one >&3; rm held; read -r line; echo $line >&3; cat /proc/$$/fd/3";
  const { pid } = await parent.commands.run(holder, { background: true, stdin: true, timeoutMs: 0 });
  const terminal = await parent.pty.create({ cols: 80, rows: 24, timeoutMs: 0, onData: () => {} });
  await parent.pty.sendInput(terminal.pid, Buffer.from("WORD=kept\n"));

  await parent.pause();
  await eventually(async () => expect(await server.footprint()).toEqual({ vms: 0, devices: 0, folders: 0 }));
  await parent.connect();
  for (const [index, sandbox] of [...(await forkOf(parent, 2)), parent].entries()) {
    expect(await askKeeper(sandbox, `put b ${index}`)).toBe(`a=1 b=${index}`);
    const command = await sandbox.commands.connect(pid);
    await sandbox.commands.sendStdin(pid, `two${index}\n`);
    expect((await command.wait()).stdout).toBe(`one\ntwo${index}\n`);

    const screen: Uint8Array[] = [];
    await sandbox.pty.connect(terminal.pid, { onData: (data) => void screen.push(data) });
    await sandbox.pty.sendInput(terminal.pid, Buffer.from("echo $WORD-$KEPT\n"));
    await eventually(() => expect(String(Buffer.concat(screen))).toContain("kept-yes"));
    expect((await sandbox.getInfo()).metadata).toEqual({ run: "7" });
  }
});

test("each child has the right clock, and its own identity, token and random numbers", async () => {
  const parent = await create();
  await parent.pause();
  await setTimeout(3000);
  const resumedAt = Date.now();
  await parent.connect();
  const family = [parent, ...(await forkOf(parent, 3))];
  const facts = await Promise.all(
    family.map((sandbox) =>
      sh(sandbox, "echo $(head -c16 /dev/urandom | base64) $(date +%s%3N) $HOSTNAME $E2B_SANDBOX_ID"),
    ),
  );
  for (const [index, line] of facts.entries()) {
    const [, clock, ...names] = line.split(" ");
    expect(names).toEqual([family[index].sandboxId, family[index].sandboxId]);
    expect(Number(clock)).toBeGreaterThan(resumedAt - 1000);
    expect(Number(clock)).toBeLessThan(Date.now() + 1000);
  }
  expect(new Set(facts.map((line) => line.split(" ")[0])).size).toBe(4);

  const tokens = await Promise.all(
    family.map(async ({ sandboxId }) => (await server.get(`/sandboxes/${sandboxId}`)).envdAccessToken),
  );
  expect(new Set(tokens).size).toBe(4);
  const headers = { "e2b-sandbox-id": family[1].sandboxId, "e2b-sandbox-port": "49983", "x-access-token": tokens[0] };
  expect((await fetch(`${server.url}/files?path=/etc/passwd`, { headers })).status).toBe(401);
});

test("a snapshot starts any number of sandboxes, and outlives its source", async () => {
  const source = await create();
  await startKeeper(source);
  await askKeeper(source, "put a 5");
  await source.files.write("note", "first");
  const first = await source.createSnapshot({ name: "Work" });
  // A page that became zeros must not show the layer below.
  await askKeeper(source, "put a 0");
  await source.files.write("note", "second");
  const second = await server.varve("snapshot", "create", source.sandboxId, "--name", "work", "--wait");
  await source.kill();

  expect(await Sandbox.listSnapshots({ ...server.sdk, sandboxId: source.sandboxId }).nextItems()).toEqual([
    { snapshotId: second, names: ["work"] },
    { snapshotId: first.snapshotId, names: [] },
  ]);
  const [old, current] = [
    await Sandbox.create(first.snapshotId, server.sdk),
    await Sandbox.create("work:default", server.sdk),
  ];
  await server.varve("snapshot", "rm", "work");
  expect([
    await Sandbox.deleteSnapshot(first.snapshotId, server.sdk),
    await Sandbox.deleteSnapshot(second, server.sdk),
  ]).toEqual([true, false]);
  await server.varve("gc");
  expect([await askKeeper(old), await old.files.read("note")]).toEqual(["a=5", "first"]);
  expect([await askKeeper(current), await current.files.read("note")]).toEqual(["a=0", "second"]);
  await expect(Sandbox.create("work", server.sdk)).rejects.toThrow(/not found/);
});

test("a capture stores only what changed since the last one", async () => {
  const sandbox = await create();
  const bytesAfter = async (command: string) => {
    await sh(sandbox, command);
    await server.varve("snapshot", "create", sandbox.sandboxId, "--wait");
    return JSON.parse(await server.varve("df", "--json")).repository.byKind.snapshot.bytes;
  };
  const first = await bytesAfter("head -c 16M /dev/urandom >/dev/shm/a; head -c 8M /dev/urandom >b");
  const second = await bytesAfter("head -c 2M /dev/urandom >/dev/shm/c; head -c 32M /dev/zero >/dev/shm/d");
  expect(first).toBeGreaterThan(24 * MIB);
  expect(second - first).toBeGreaterThan(2 * MIB);
  expect(second - first).toBeLessThan(5 * MIB);
});

test("a disk-only pause keeps files that were only in the guest's cache, and no process", async () => {
  const id = await server.varve("start");
  await server.varve("exec", id, "sh", "-c", "echo unsynced >note; echo gone >/dev/shm/note");
  await server.varve("pause", id, "--disk-only");
  expect(await server.get(`/sandboxes/${id}`)).toMatchObject({ state: "paused", pauseMode: "filesystem" });
  await server.varve("resume", id);
  await server.varve("timeout", id, "1h");
  const [child] = (await server.varve("fork", id)).split("\n");
  expect(await server.varve("exec", child, "sh", "-c", "cat note; ls /dev/shm")).toBe("unsynced");
});

test("a sandbox pauses at its deadline, and traffic wakes only one that asked for it", async () => {
  const waking = await create({ lifecycle: { onTimeout: "pause", autoResume: true } });
  const sleeping = await create({ lifecycle: { onTimeout: "pause" } });
  await waking.files.write("/dev/shm/note", "kept");
  await Promise.all([waking.setTimeout(1000), sleeping.setTimeout(1000)]);
  await eventually(async () => expect([await stateOf(waking), await stateOf(sleeping)]).toEqual(["paused", "paused"]));

  expect(await Promise.all([1, 2, 3].map(() => waking.files.read("/dev/shm/note")))).toEqual(["kept", "kept", "kept"]);
  await expect(sh(sleeping, "true")).rejects.toThrow();
  expect([await stateOf(waking), await stateOf(sleeping), vmsOf(server.directory).length]).toEqual([
    "running",
    "paused",
    1,
  ]);
});

test("concurrent calls have one outcome", async () => {
  const { sandboxId } = await create();
  const all = async (suffix: string, method = "POST") => {
    const calls = [1, 2, 3, 4].map(() => server.request(method, `/sandboxes/${sandboxId}${suffix}`));
    return (await Promise.all(calls)).map(({ status }) => status).sort();
  };
  expect(await all("/pause")).toEqual([204, 409, 409, 409]);
  expect(await all("/connect")).toEqual([200, 200, 200, 201]);
  expect(vmsOf(server.directory)).toHaveLength(1);
  const [, , kills] = await Promise.all([all("/pause"), all("/connect"), all("", "DELETE")]);
  expect(kills).toEqual([204, 404, 404, 404]);
  await eventually(async () => expect(await server.footprint()).toEqual({ vms: 0, devices: 0, folders: 0 }));
});

test("an extension that races the deadline is either refused or kept", async () => {
  const race = async (delayMs: number) => {
    const { sandboxId } = await create();
    const setDeadline = (timeout: number) => server.request("POST", `/sandboxes/${sandboxId}/timeout`, { timeout });
    await setDeadline(0);
    await setTimeout(delayMs);
    return { sandboxId, status: (await setDeadline(600)).status };
  };
  const outcomes = await Promise.all([0, 40, 80, 120, 160, 200].map(race));
  await setTimeout(1000);
  const alive = (await server.get("/sandboxes")).map(({ sandboxID }: { sandboxID: string }) => sandboxID);
  for (const { sandboxId, status } of outcomes) expect(status).toBe(alive.includes(sandboxId) ? 204 : 404);
});

test("a stream that was attached at a pause ends, and blocks nobody", async () => {
  const sandbox = await create();
  const flood = "echo started; read -r; head -c 20M /dev/zero; touch done";
  const started = Promise.withResolvers<void>();
  const command = await sandbox.commands.run(flood, {
    background: true,
    stdin: true,
    timeoutMs: 0,
    onStdout: () => started.resolve(),
  });
  await started.promise;
  const ended = command.wait().catch((error) => error);
  await sandbox.pause();
  expect(await ended).toBeInstanceOf(Error);
  await sandbox.connect();
  await sandbox.commands.sendStdin(command.pid, "\n");
  await eventually(async () => expect(await sandbox.files.exists("done")).toBe(true));
});

test("300 cycles stay under 32 layers, and lose nothing", { timeout: 900_000 }, async () => {
  let sandbox = await create();
  const deepest = { disk: 0, memory: 0 };
  for (let cycle = 0; cycle < 300; cycle++) {
    await sandbox.files.write(`cycles/${cycle}`, `${cycle}`);
    const { snapshotID } = await (await server.request("POST", `/sandboxes/${sandbox.sandboxId}/snapshots`, {})).json();
    const { layers } = await server.get(`/snapshots/${snapshotID}`);
    for (const kind of ["disk", "memory"] as const) deepest[kind] = Math.max(deepest[kind], layers[kind]);
    // A chain grows in three ways: while a sandbox runs, through pauses, and from snapshot to snapshot.
    if (cycle >= 260) {
      const next = await Sandbox.create(snapshotID, server.sdk);
      await sandbox.kill();
      sandbox = next;
    } else if (cycle >= 220) await sandbox.pause().then(() => sandbox.connect());
    await Sandbox.deleteSnapshot(snapshotID, server.sdk);
  }
  expect(Math.min(deepest.disk, deepest.memory)).toBeGreaterThan(10);
  expect(Math.max(deepest.disk, deepest.memory)).toBeLessThan(32);
  const check =
    "sudo sysctl -q vm.drop_caches=3; cd cycles; for n in {0..299}; do read -r text <$n; [ $text = $n ] || echo $n; done";
  expect(await sh(sandbox, check)).toBe("");
});

test("a pool hands out loaded VMs, refills, keeps to its memory, and lets go of a deleted template", async () => {
  await using pooled = await TestServer.start({ args: ["--pool-size", "50", "--pool-memory", "200MiB"] });
  const settled = () =>
    eventually(async () => {
      const before = vmsOf(pooled.directory);
      await setTimeout(1500);
      expect(before).not.toEqual([]);
      expect(vmsOf(pooled.directory)).toEqual(before);
      return before.map(({ pid }) => pid);
    });
  const [dying] = await settled();
  process.kill(dying, "SIGKILL");
  const loaded = await settled();
  expect(loaded).not.toContain(dying);
  expect(loaded.length).toBeLessThan(20);

  const sandbox = await Sandbox.create(pooled.sdk);
  expect(await sh(sandbox, "echo $HOSTNAME")).toBe(sandbox.sandboxId);
  await eventually(() => expect(vmsOf(pooled.directory).filter(({ pid }) => !loaded.includes(pid))).not.toEqual([]));
  await pooled.varve("template", "rm", "base");
  await eventually(() => expect(vmsOf(pooled.directory)).toHaveLength(1));
  expect(loaded).toContain(vmsOf(pooled.directory)[0].pid);
});
