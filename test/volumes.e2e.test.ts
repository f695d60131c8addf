import { hash, randomBytes } from "node:crypto";
import { globSync, readFileSync } from "node:fs";
import { mkdtempDisposable, readdir } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Sandbox, Volume } from "e2b";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { eventually, forkOf, sh } from "./support/guests.ts";
import { vmsOf } from "./support/leftovers.ts";
import { python } from "./support/python.ts";
import { seedRepository, TestServer } from "./support/server.ts";
import { mount, unmount } from "./support/volumes.ts";

const resources = new AsyncDisposableStack();
let server: TestServer;
let repository: string;
const startServer = (...args: string[]) =>
  TestServer.start({ args: ["--repository", repository, ...args], seeded: false });

beforeAll(async () => {
  repository = resources.use(await mkdtempDisposable(join(tmpdir(), "varve-volumes-"))).path;
  await seedRepository(repository);
  server = resources.use(await startServer());
});
afterEach(() => server.killAll());
afterAll(() => resources.disposeAsync());

/** The same volume, with its content reached through `on`. */
const through = (on: TestServer, volume: Volume): Promise<Volume> => {
  process.env.E2B_VOLUME_API_URL = on.url;
  return Volume.connect(volume.volumeId, on.sdk);
};
const newVolume = (name: string) => Volume.create(name, server.sdk);
const create = (volumeMounts: Record<string, Volume | string> = {}, options = {}, on = server) =>
  Sandbox.create({ ...on.sdk, timeoutMs: 900_000, volumeMounts, ...options });
const pathsIn = async (volume: Volume, path: string, depth = 1) =>
  (await volume.list(path, { depth })).map((entry) => entry.path);

test("volumes are made, listed and deleted, and their files are managed with no sandbox", async () => {
  const volume = await newVolume("files");
  await expect(newVolume("files")).rejects.toThrow(/has the name files/);
  await expect(newVolume("a/b")).rejects.toThrow(/name/);
  expect(await Volume.list(server.sdk)).toContainEqual(expect.objectContaining({ volumeId: volume.volumeId }));
  expect(await volume.list("/")).toEqual([]);

  await expect(volume.makeDir("/a/b")).rejects.toThrow(/not found/);
  expect(await volume.makeDir("/a/b", { force: true, mode: 0o750, uid: 7 })).toMatchObject({ mode: 0o750, uid: 7 });
  await expect(volume.makeDir("/a/b")).rejects.toThrow(/exists/);
  expect(await volume.writeFile("a/ü ñ.txt", "one", { mode: 0o600 })).toMatchObject({ path: "/a/ü ñ.txt", size: 3 });
  await expect(volume.writeFile("/a/ü ñ.txt", "two")).rejects.toThrow(/exists/);
  expect(await volume.writeFile("/a/ü ñ.txt", "", { force: true })).toMatchObject({ size: 0, mode: 0o600 });
  expect(await volume.readFile("/a/ü ñ.txt")).toBe("");
  expect(await volume.updateMetadata("/a", { gid: 5, mode: 0o711 })).toMatchObject({ uid: 7, gid: 5, mode: 0o711 });
  expect(await pathsIn(volume, "/", 2)).toEqual(["/a", "/a/b", "/a/ü ñ.txt"]);
  await expect(volume.readFile("/a")).rejects.toThrow(/not a regular file/);
  await expect(volume.remove("/")).rejects.toThrow(/root/);

  const bytes = randomBytes(5 * 2 ** 20 + 1);
  await volume.writeFile("/big", new Blob([bytes]).stream());
  const broken = new ReadableStream({ start: (out) => out.enqueue(bytes), pull: (out) => out.error(new Error("cut")) });
  await expect(volume.writeFile("/big", broken, { force: true })).rejects.toThrow();
  const back = await new Response(await volume.readFile("/big", { format: "stream" })).bytes();
  expect(hash("sha1", back)).toBe(hash("sha1", bytes));
  await volume.remove("/a");
  expect([await volume.exists("/a"), await pathsIn(volume, "/")]).toEqual([false, ["/big"]]);

  const other = await newVolume("other");
  for (const authorization of ["", `Bearer ${other.token}`]) {
    const url = `${server.url}/volumecontent/${volume.volumeId}/file?path=/big`;
    expect((await fetch(url, { headers: { authorization, "x-api-key": server.apiKey } })).status).toBe(401);
  }
  await server.varve("volume", "rm", "files", other.volumeId);
  await expect(volume.readFile("/big")).rejects.toThrow(/not found/);
  await server.varve("volume", "create", "files", "--size", "1GiB");
  expect(JSON.parse(await server.varve("volume", "ls"))).toMatchObject([{ name: "files", sizeMB: 1024 }]);
});

test("Python's SDK manages a volume's files", async () => {
  expect(await python([join(import.meta.dirname, "support/volume_check.py")], { env: server.env })).toBe("passed");
});

test("a sandbox and the content API share a volume, which no path leaves, and a kill loses nothing", async () => {
  const volume = await newVolume("shared");
  await volume.writeFile("/before", "from the API");
  const sandbox = await create({ "/mnt/data": volume });
  expect((await sandbox.getInfo()).volumeMounts).toEqual([{ name: "shared", path: "/mnt/data" }]);
  await volume.writeFile("/during", "live");
  const links = "ln -s /etc absolute; ln -s ../../etc relative; ln -s /etc/passwd file; ln -s /proc/1/root magic";
  const nodes = "mkdir inner; sudo mount --bind /etc inner; sudo mknod disk b 254 0; ln -s /before inside";
  expect(await sh(sandbox, `cd /mnt/data; cat before during; ${links}; ${nodes}`)).toBe("from the APIlive");

  const outside = [
    "/absolute/passwd",
    "/relative/passwd",
    "/file",
    "/magic/etc/passwd",
    "../../etc/passwd",
    "/inner/passwd",
  ];
  for (const path of outside) await expect(volume.readFile(path)).rejects.toThrow(/not found/);
  await expect(volume.readFile("/disk")).rejects.toThrow(/not a regular file/);
  await expect(volume.list("/absolute")).rejects.toThrow(/not found/);
  await expect(volume.writeFile("/absolute/new", "x", { force: true })).rejects.toThrow(/not found/);
  await expect(volume.updateMetadata("/file", { mode: 0 })).rejects.toThrow(/not found/);
  await expect(volume.remove("/relative/passwd")).rejects.toThrow(/not found/);
  expect(await volume.getInfo("/file")).toMatchObject({ type: "symlink", target: "/etc/passwd" });
  expect(await volume.readFile("/inside")).toBe("from the API");
  await volume.writeFile("/file", "replaced", { force: true });
  await volume.remove("/absolute");
  expect(await sh(sandbox, "stat -c %a /etc/passwd; head -c 4 /etc/passwd")).toBe("644\nroot");

  const held = new RegExp(`shared is mounted for writing by sandbox ${sandbox.sandboxId}`);
  await expect(create({ "/data": "shared" })).rejects.toThrow(held);
  await expect(Volume.destroy(volume.volumeId, server.sdk)).rejects.toThrow(held);
  await expect(create({ "/data": "absent" })).rejects.toThrow(/"absent" was not found/);
  await sh(sandbox, "echo unsynced >/mnt/data/last");
  await sandbox.kill();
  expect(await volume.readFile("/last")).toBe("unsynced\n");

  const expiring = await create({ "/data": volume });
  await sh(expiring, "echo late >/data/late");
  await expiring.setTimeout(1000);
  await eventually(async () => expect(await expiring.isRunning()).toBe(false));
  expect(await volume.readFile("/late")).toBe("late\n");
});

test("volumes are swapped behind a path of a running sandbox, in part or read-only", async () => {
  const [red, blue] = [await newVolume("red"), await newVolume("blue")];
  const [first, second] = [await create(), await create()];
  expect(await mount(server, first, { name: "red", path: "/work", subPath: "team/one" })).toBe("ok");
  expect(await mount(server, first, { name: "red", path: "/all", readOnly: true })).toBe("ok");
  expect(await sh(first, "echo red >/work/f; cat /all/team/one/f; touch /all/x 2>&1 || true")).toMatch(
    /^red\n.*Read-only/,
  );
  expect(await mount(server, first, { name: "blue", path: "/work" })).toMatch(/^409 Something is mounted at \/work/);
  for (const path of ["/", "relative", "/proc/x", "/a/../etc", "/etc/passwd"]) {
    expect(await mount(server, first, { name: "blue", path })).toMatch(/^400 /);
  }
  expect(await mount(server, second, { name: "red", path: "/r", readOnly: true })).toContain(first.sandboxId);

  const user = await first.commands.run("exec 3>/work/open; echo kept >&3; echo ready; read; echo lost >&3", {
    background: true,
    stdin: true,
  });
  await eventually(() => expect(user.stdout).toBe("ready\n"));
  expect(await unmount(server, first, "/all")).toBe("ok");
  expect(await unmount(server, first, "/work")).toMatch(/^409 \/work is in use/);
  expect(await unmount(server, first, "/work", true)).toBe("ok");
  expect(await unmount(server, first, "/work")).toMatch(/^404 /);
  expect(await mount(server, first, { name: "blue", path: "/work" })).toBe("ok");
  await first.commands.sendStdin(user.pid, "\n");
  await expect(user.wait()).rejects.toMatchObject({ stderr: expect.stringContaining("Input/output error") });
  expect(await sh(first, "ls /work; echo blue >/work/f")).toBe("");
  expect([await red.readFile("/team/one/open"), await blue.readFile("/f")]).toEqual(["kept\n", "blue\n"]);

  expect(await unmount(server, first, "/work")).toBe("ok");
  for (const reader of [first, second]) {
    expect(await mount(server, reader, { name: "blue", path: "/r", readOnly: true })).toBe("ok");
    expect(await sh(reader, "cat /r/f")).toBe("blue");
  }
  const force =
    'disk=$(findmnt -no SOURCE /r); sudo blockdev --setrw "$disk"; sudo dd if=/dev/zero of="$disk" count=8 oflag=direct';
  await expect(sh(second, force)).rejects.toMatchObject({ stderr: expect.stringContaining("Input/output error") });
  await expect(create({ "/data": blue })).rejects.toThrow(/mounted read-only by sandboxes/);
  expect(await mount(server, second, { name: "red", path: "/red", subPath: "none", readOnly: true })).toMatch(
    /^400 .*none/,
  );
});

test("a pause keeps a volume, and forks and snapshots get copies", async () => {
  const volume = await newVolume("captured");
  const parent = await create({ "/data": volume });
  const script = "exec 3>/data/log; echo ready; while read -r line; do echo $line >&3; echo $line; done";
  const { pid } = await parent.commands.run(script, { background: true, stdin: true, timeoutMs: 0 });
  const append = async (sandbox: Sandbox, line: string) => {
    await sandbox.commands.sendStdin(pid, `${line}\n`);
    await eventually(async () => expect(await sh(sandbox, "tail -1 /data/log")).toBe(line));
  };
  await append(parent, "one");
  await parent.pause();
  expect(await volume.readFile("/log")).toBe("one\n");
  await expect(create({ "/data": volume })).rejects.toThrow(parent.sandboxId);
  await parent.connect();
  await append(parent, "two");

  const [child] = await forkOf(parent, 1);
  await append(child, "child");
  await append(parent, "three");
  expect((await child.getInfo()).volumeMounts).toEqual([]);
  expect([await sh(child, "cat /data/log"), await volume.readFile("/log")]).toEqual([
    "one\ntwo\nchild",
    "one\ntwo\nthree\n",
  ]);
  const { snapshotId } = await parent.createSnapshot();

  await parent.pause();
  await volume.writeFile("/log", "rewritten", { force: true });
  await parent.connect();
  expect(await sh(parent, "cat /data/log; echo more >/data/more")).toBe("rewritten");
  expect((await server.request("POST", `/sandboxes/${parent.sandboxId}/pause`, { memory: false })).status).toBe(204);
  await parent.connect();
  await sh(parent, "echo booted >>/data/more");
  await parent.pause();
  await parent.kill();
  const restored = await Sandbox.create(snapshotId, { ...server.sdk, volumeMounts: { "/data": volume } });
  expect(await sh(restored, "cat /data/more")).toBe("more\nbooted");
});

test("what a guest synced outlives its VM and its server, and a long history is merged", async () => {
  const volume = await newVolume("crashed");
  const sandbox = await create({ "/data": volume });
  for (let round = 0; round < 12; round++) {
    await sh(sandbox, `echo ${round} >>/data/rounds; sync /data/rounds`);
    await sandbox.createSnapshot({ name: "round" });
  }
  await server.crashAndRestart();
  await volume.writeFile("/adopted", "yes");
  await sh(sandbox, "echo synced >/data/synced; sync /data/synced");
  await server.signal("SIGKILL");
  for (const { pid } of vmsOf(server.directory)) process.kill(pid, "SIGKILL");
  await server.launch();

  const reader = await create();
  expect(await mount(server, reader, { name: "crashed", path: "/r", readOnly: true })).toBe("ok");
  expect(await sh(reader, "cd /r; cat synced adopted; wc -l <rounds")).toBe("synced\nyes12");
  await eventually(async () =>
    expect(await server.get(`/volumes/${volume.volumeId}`)).toMatchObject({ published: true }),
  );
  const [latest] = globSync(join(repository, "volumes/default/crashed/*"));
  expect(JSON.parse(readFileSync(latest, "utf8")).layers.length).toBeLessThan(12);
});

test("servers that share a repository share its volumes, with one writer among them, also in warm VMs", async () => {
  await using second = await startServer("--pool-size", "1");
  await using _ = { [Symbol.asyncDispose]: () => through(server, volume).then(() => second.killAll()) };
  const volume = await newVolume("roaming");
  const attempts = await Promise.allSettled([server, second].map((on) => create({ "/data": volume }, {}, on)));
  const [writer] = attempts.flatMap((attempt) => (attempt.status === "fulfilled" ? attempt.value : []));
  expect(attempts.filter(({ status }) => status === "rejected")).toMatchObject([
    { reason: { message: expect.stringContaining(writer.sandboxId) } },
  ]);
  const [here, there] = attempts[0].status === "fulfilled" ? [server, second] : [second, server];
  await expect((await through(there, volume)).writeFile("/no", "x")).rejects.toThrow(writer.sandboxId);

  await sh(writer, "echo here >/data/log");
  await writer.pause();
  await eventually(async () => expect((await here.get(`/sandboxes/${writer.sandboxId}`)).safety.published).toBe(true));
  const moved = await Sandbox.connect(writer.sandboxId, there.sdk);
  await sh(moved, "echo there >>/data/log");
  await moved.kill();
  await Promise.all([server, second].map((on) => on.varve("gc")));
  const back = await create({ "/data": volume }, {}, here);
  expect(await sh(back, "cat /data/log")).toBe("here\nthere");

  await newVolume("warm");
  await eventually(async () => {
    const waiting = await readdir(join(second.directory, "machines"));
    const warm = await create({ "/data": "warm" }, {}, second);
    await sh(warm, "mountpoint /data");
    await warm.kill();
    expect(waiting).toContain(warm.sandboxId);
  });

  await there.varve("volume", "release", "roaming");
  const heir = await create({ "/data": volume }, {}, there);
  // Its server may have noticed already, and unmounted it.
  await sh(back, "echo fenced >>/data/log || true");
  await expect((await through(here, volume)).writeFile("/fenced", "x")).rejects.toThrow(heir.sandboxId);
  await sh(heir, "echo heir >>/data/log");
  await Promise.all([back.kill(), heir.kill()]);
  expect(await (await through(here, volume)).readFile("/log")).toBe("here\nthere\nheir\n");
});
