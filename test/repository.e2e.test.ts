import { globSync } from "node:fs";
import { mkdtempDisposable, readFile, rename, rm, utimes, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { Sandbox } from "e2b";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { askKeeper, eventually, sh, startKeeper } from "./support/guests.ts";
import { Minio, whyNoMinio } from "./support/minio.ts";
import { output } from "./support/run.ts";
import { seedRepository, TestServer } from "./support/server.ts";

const MIB = 2 ** 20;
/** Set it above 60 s to pass the deadline that other remote reads have. */
const OUTAGE_MS = Number(process.env.VARVE_TEST_OUTAGE_MS ?? 2000);
const scratch = () => mkdtempDisposable(join(tmpdir(), "varve-repository-"));
const usageOf = async (server: TestServer) => JSON.parse(await server.varve("df", "--json"));
const collect = async (server: TestServer, ...flags: string[]) =>
  JSON.parse(await server.varve("gc", "--json", ...flags));

test("diff lists what an agent did, and export publishes it without the sandbox's variables", async () => {
  await using server = await TestServer.start();
  await using directory = await scratch();
  const sandbox = await Sandbox.create({ ...server.sdk, envs: { TOKEN: "hunter2" } });
  await sh(sandbox, "mkdir work; cd work; echo 1 >changed; echo 2 >removed; echo 3 >same");
  await sandbox.createSnapshot({ name: "before" });
  await sh(sandbox, "cd work; echo 4 >changed; rm removed; mkdir new; echo 5 >new/$'line\\nbreak'");
  await sandbox.createSnapshot({ name: "after" });
  await sandbox.kill();

  expect((await server.varve("diff", "before", "after")).replaceAll("/home/user/work", "").split("\n")).toEqual([
    "C /changed",
    "A /new/",
    "A /new/line\\x0abreak",
    "D /removed",
  ]);
  expect(await server.varve("diff", "after", "after")).toBe("");
  expect((await server.cli(["diff", "after", "nope"])).stderr).toMatch(/"nope" was not found/);

  const exported = await server.cli(["snapshot", "export", "after", "oci:image:v1"], { cwd: directory.path });
  expect(exported).toMatchObject({ status: 0, stdout: expect.stringMatching(/^sha256:/) });
  const image = `oci:${directory.path}/image:v1`;
  expect(await server.varve("image", "inspect", image)).not.toContain("hunter2");
  await server.varve("image", "export", image, join(directory.path, "disk.raw"));
  await output("/sbin/e2fsck", ["-fn", join(directory.path, "disk.raw")]);
  expect(await output("/sbin/debugfs", ["-R", "cat /home/user/work/changed", join(directory.path, "disk.raw")])).toBe(
    "4",
  );
});

test("gc frees what nothing refers to, on any server that shares the directory", async () => {
  await using directory = await scratch();
  await seedRepository(directory.path);
  const options = { args: ["--repository", directory.path], seeded: false };
  await using first = await TestServer.start(options);
  await using second = await TestServer.start(options);
  const emptyBytes = (await usageOf(first)).repository.totalBytes;

  const source = await Sandbox.create(first.sdk);
  const digest = await sh(source, "head -c 8M /dev/urandom | tee data | md5sum");
  await first.varve("snapshot", "create", source.sandboxId, "--name", "shared", "--wait");
  await source.kill();
  expect(JSON.parse(await second.varve("snapshot", "ls"))).toMatchObject([
    { names: ["shared"], safety: { nodeLoss: false } },
  ]);
  const user = await Sandbox.create("shared", second.sdk);

  await first.varve("snapshot", "rm", "shared");
  expect((await collect(first)).repositoryBytes).toBe(0);
  expect((await usageOf(first)).repository.byKind.running.bytes).toBeGreaterThan(8 * MIB);
  expect(await sh(user, "sudo sysctl -q vm.drop_caches=3; md5sum <data")).toBe(digest);

  await user.kill();
  const planned = await collect(second, "--dry-run");
  expect(planned.repositoryBytes).toBeGreaterThan(8 * MIB);
  expect((await usageOf(second)).repository.totalBytes).toBe(emptyBytes + planned.repositoryBytes);
  expect((await collect(second)).repositoryBytes).toBe(planned.repositoryBytes);
  expect((await usageOf(first)).repository.totalBytes).toBe(emptyBytes);
  await expect(Sandbox.create("shared", second.sdk)).rejects.toThrow(/not found/);
});

test("only an operator's limit expires a template, and never base or a snapshot", async () => {
  await using server = await TestServer.start();
  const repository = join(server.directory, "repository");
  const [base] = globSync(`${repository}/snapshots/*`);
  const id = "a".repeat(20);
  await writeFile(
    `${repository}/snapshots/${id}`,
    JSON.stringify({ ...JSON.parse(await readFile(base, "utf8")), recipe: "" }),
  );
  await output("install", ["-D", "/dev/null", `${repository}/names/old/1-${id}`]);
  await server.varve("snapshot", "create", await server.varve("start"), "--name", "mine", "--wait");
  const longAgo = new Date(Date.now() - 40 * 86_400_000);
  for (const path of globSync(`${repository}/snapshots/*`)) if (path !== base) await utimes(path, longAgo, longAgo);

  expect((await collect(server)).expiredTemplates).toEqual([]);
  expect((await collect(server, "--expire-after", "60 days")).expiredTemplates).toEqual([]);
  expect((await collect(server, "--expire-after", "30d", "--dry-run")).expiredTemplates).toEqual(["old"]);
  expect(await collect(server, "--expire-above", "0")).toMatchObject({
    expiredTemplates: ["old"],
    expiredImageLayers: 0,
  });
  expect(JSON.parse(await server.varve("template", "ls"))).toMatchObject([{ names: ["base"] }]);
  expect(await server.varve("exec", await server.varve("start", "mine"), "echo", "whole")).toBe("whole");
});

test("a host that cannot run a snapshot says why, and a missing repository deletes nothing", async () => {
  await using server = await TestServer.start();
  const repository = join(server.directory, "repository");
  const document = JSON.parse(await readFile(globSync(`${repository}/snapshots/*`)[0], "utf8"));
  const { memory } = document.content;
  const withMemory = (change: object) => ({
    ...document,
    content: { ...document.content, memory: { ...memory, ...change } },
  });
  const cases: [object, RegExp][] = [
    [
      withMemory({ vmm: { ...memory.vmm, name: "firecracker", version: "1.16.1" } }),
      /saved by firecracker 1\.16.*this host has qemu/,
    ],
    [withMemory({ vmm: { ...memory.vmm, cpuFeatures: ["amx-tile", "sse2"] } }), /CPU lacks amx-tile\./],
    [withMemory({ agentProtocol: 99 }), /protocol 99/],
    [{ version: 99 }, /format 99, from a later release/],
  ];
  for (const [index, [foreign, reason]] of cases.entries()) {
    const id = `${"b".repeat(19)}${index}`;
    await writeFile(`${repository}/snapshots/${id}`, JSON.stringify(foreign));
    await expect(Sandbox.create(id, server.sdk)).rejects.toThrow(reason);
  }
  // The blobs of a document that it cannot read would look like garbage.
  expect((await server.cli(["gc"])).stderr).toMatch(/format 99/);
  await rm(`${repository}/snapshots/${"b".repeat(19)}3`);

  await rename(repository, `${repository}.away`);
  expect((await server.cli(["gc"])).stderr).toMatch(/is not the repository that holds/);
  await rename(`${repository}.away`, repository);
  expect(await sh(await Sandbox.create(server.sdk), "echo whole")).toBe("whole");
});

test("a host that cannot run the repository's base builds its own, and leaves that one alone", async () => {
  await using directory = await scratch();
  await seedRepository(directory.path);
  const [path] = globSync(`${directory.path}/snapshots/*`);
  const foreign = (await readFile(path, "utf8")).replace('"name":"qemu"', '"name":"firecracker"');
  await rm(path).then(() => writeFile(path, foreign));
  await using server = await TestServer.start({ args: ["--repository", directory.path], seeded: false });
  expect(await sh(await Sandbox.create(server.sdk), "echo own")).toBe("own");
  await server.varve("gc", "--expire-above", "0");
  expect(JSON.parse(await server.varve("template", "ls"))).toMatchObject([
    { names: [expect.stringMatching(/^base:qemu-/)] },
    { names: ["base"] },
  ]);
});

const noMinio = whyNoMinio();
describe.skipIf(noMinio)(`on S3${noMinio ? ` (skipped: ${noMinio})` : ""}`, () => {
  let minio: Minio;
  beforeAll(async () => {
    minio = await Minio.start();
    await minio.seed("shared");
  });
  afterAll(() => minio[Symbol.asyncDispose]());
  const start = () =>
    TestServer.start({ args: ["--repository", minio.repository("shared")], env: minio.env, seeded: false });

  test("a second server with an empty disk restores lazily, and only one server resumes a pause", async () => {
    await using first = await start();
    const sandbox = await Sandbox.create(first.sdk);
    const { sandboxId } = sandbox;
    await startKeeper(sandbox);
    await askKeeper(sandbox, "put a 1");
    await first.varve("snapshot", "create", sandboxId, "--name", "remote", "--wait");
    await askKeeper(sandbox, "put b 2");
    expect((await first.cli(["pause", sandboxId, "--wait"])).stderr).toBe("Safe from power loss and node loss.\n");

    await using second = await start();
    const restored = await Sandbox.create("remote", second.sdk);
    // An idle guest reads next to nothing, so only the prefetch can bring in what its trace lists.
    await eventually(async () => expect((await usageOf(second)).local.cacheBytes).toBeGreaterThan(13 * MIB));
    expect(await askKeeper(restored)).toBe("a=1");
    const { repository, local } = await usageOf(second);
    expect(local.cacheBytes + local.copyBytes).toBeLessThan(repository.totalBytes / 2);

    const servers = [first, second];
    const statuses = await Promise.all(
      servers.map(async (server) => (await server.request("POST", `/v2/sandboxes/${sandboxId}/connect`)).status),
    );
    expect(statuses.toSorted()).toEqual([201, 404]);
    const [winner, loser] = statuses[0] === 201 ? servers : servers.toReversed();
    await askKeeper(await Sandbox.connect(sandboxId, winner.sdk), "put c 3");
    await winner.varve("pause", sandboxId, "--wait");
    await winner.signal("SIGKILL");
    expect(await askKeeper(await Sandbox.connect(sandboxId, loser.sdk))).toBe("a=1 b=2 c=3");
    expect(first.log + second.log).not.toContain(minio.credentials.secretAccessKey);
  });

  test("a guest that misses the cache during an outage waits, and another can still be killed", async () => {
    await using server = await start();
    const [waiting, killed] = await Promise.all([Sandbox.create(server.sdk), Sandbox.create(server.sdk)]);
    await Promise.all([sh(waiting, "true"), sh(killed, "true")]);
    await minio.stop();
    await using _restore = { [Symbol.asyncDispose]: () => minio.launch() };
    const [version] = [waiting, killed].map((sandbox) => sh(sandbox, "git --version").catch(String));
    await setTimeout(OUTAGE_MS);
    expect(await killed.kill()).toBe(true);
    await minio.launch();
    expect(await version).toMatch(/^git version/);
    await eventually(async () => expect(await server.footprint()).toEqual({ vms: 1, devices: 4, folders: 1 }));
  });

  test("an outage delays publishing with a clear message, and loses nothing, even across a restart", async () => {
    await using server = await start();
    const sandbox = await Sandbox.create(server.sdk);
    await startKeeper(sandbox);
    await askKeeper(sandbox, "put a 1");
    // Otherwise the guest may touch a page that is not cached, and the snapshot would rightly wait for the outage.
    expect((await server.request("POST", "/varve/warm", { template: "base" })).status).toBe(200);
    await minio.stop();

    const { snapshotId } = await sandbox.createSnapshot({ name: "delayed" });
    const safety = async () => (await server.get(`/snapshots/${snapshotId}`)).safety;
    const problem = expect.stringMatching(/s3:\/\/varve\/shared cannot be used/);
    await eventually(async () =>
      expect(await safety()).toEqual({ powerLoss: true, nodeLoss: false, published: false, problem }),
    );
    expect((await server.cli(["gc"])).stderr).toEqual(problem);
    await server.crashAndRestart();

    await minio.launch();
    await eventually(async () => expect(await safety()).toEqual({ powerLoss: true, nodeLoss: true, published: true }));
    expect(await askKeeper(sandbox, "put b 2")).toBe("a=1 b=2");
    await using other = await start();
    expect(await askKeeper(await Sandbox.create("delayed", other.sdk))).toBe("a=1");
  });
});
