import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, globSync } from "node:fs";
import { mkdir, mkdtempDisposable, readFile, rm, stat, symlink, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Sandbox } from "e2b";
import { expect, test } from "vitest";
import { askKeeper, eventually, sh, startKeeper } from "./support/guests.ts";
import { mountsUnder, processesOf, vmsOf } from "./support/leftovers.ts";
import { output, run, VARVE } from "./support/run.ts";
import { seedRepository, TestServer } from "./support/server.ts";

const scratch = () => mkdtempDisposable(join(tmpdir(), "varve-serve-"));
const oneLine = (pattern: RegExp) => ({
  status: 1,
  stdout: "",
  stderr: expect.stringMatching(new RegExp(`^varve: [^\n]*${pattern.source}[^\n]*\n$`)),
});

test("the demo builds base, does its steps and leaves nothing running", { timeout: 600_000 }, async () => {
  await using directory = await scratch();
  const demo = join(import.meta.dirname, "../scripts/demo.ts");
  const printed = await output(process.execPath, [demo], { env: { VARVE_DEMO_DIR: directory.path } });
  expect(printed).toMatch(/\d+ ms {2}run Python: Python 3\.\d+/);
  expect(printed).toMatch(/\d+ ms {2}read it in the fork: Hello from Varve/);
  expect([...processesOf(directory.path), ...mountsUnder(directory.path)]).toEqual([]);
});

test("a server makes a private key, keeps it, and prints variables that work", async () => {
  await using parent = await scratch();
  // Longer than a socket's address, and with what a shell and QEMU would split at.
  const directory = join(parent.path, `it's a,b ${"x".repeat(100)}`);
  await seedRepository(join(directory, "repository"));
  const keys: string[] = [];
  for (const command of ["start", "ls"]) {
    const server = spawn(VARVE, ["serve", "--data-dir", directory, "--port", "0"], {
      env: { ...process.env, VARVE_API_KEY: undefined },
    });
    await using _stop = {
      [Symbol.asyncDispose]: async () => void (await output(VARVE, ["stop", "--data-dir", directory])),
    };
    const printed = String((await once(server.stdout, "data"))[0]);
    keys.push((await readFile(join(directory, "api-key"), "utf8")).trim());
    expect(printed).not.toContain(keys[0]);
    for (const name of ["API_URL", "SANDBOX_URL", "VOLUME_API_URL", "DOMAIN", "API_KEY"])
      expect(printed).toContain(`export E2B_${name}=`);
    expect(await output("sh", ["-c", `${printed}\n"$0" ${command}`, VARVE])).toMatch(
      command === "ls" ? /"paused"/ : /^[a-z0-9]{20}$/,
    );
  }
  expect(keys).toEqual([expect.stringMatching(/^e2b_[0-9a-f]{40}$/), keys[0]]);
  expect((await stat(join(directory, "api-key"))).mode & 0o777).toBe(0o600);
  expect([...processesOf(directory), ...mountsUnder(directory)]).toEqual([]);
});

test("a taken port or data directory is named, and a second server with its own works", async () => {
  await using first = await TestServer.start();
  await using parent = await scratch();
  const unused = join(parent.path, "data");
  expect(await run(VARVE, ["serve", "--data-dir", unused, "--port", `${first.port}`])).toEqual(
    oneLine(/is in use.*--port/),
  );
  expect(existsSync(unused)).toBe(false);
  const busy = await run(VARVE, ["serve", "--data-dir", first.directory, "--port", "0"]);
  expect(busy).toEqual(oneLine(new RegExp(`process ${first.pid}.*--data-dir`)));

  await using second = await TestServer.start();
  const [one, two] = await Promise.all([Sandbox.create(first.sdk), Sandbox.create(second.sdk)]);
  await expect(Sandbox.getInfo(two.sandboxId, first.sdk)).rejects.toThrow(/not found/);
  await second.varve("stop", "--data-dir", second.directory);
  expect(await sh(one, "echo alive")).toBe("alive");
});

test("a missing package is named", async () => {
  await using parent = await scratch();
  await mkdir(join(parent.path, "bin"));
  for (const name of ["dirname", "readlink"]) await symlink(`/usr/bin/${name}`, join(parent.path, "bin", name));
  const data = join(parent.path, "data");
  const result = await run(VARVE, ["serve", "--data-dir", data, "--port", "0"], {
    env: { PATH: join(parent.path, "bin") },
  });
  expect(result).toEqual(oneLine(/apt-get install qemu-system-x86/));
  expect(existsSync(data)).toBe(false);
});

test("a damaged layer is named, and leaves nothing", async () => {
  await using server = await TestServer.start();
  const [document] = globSync(join(server.directory, "repository/snapshots/*"));
  const { disk, memory } = JSON.parse(await readFile(document, "utf8")).content;
  const flipMiddle = (bytes: Buffer) => Buffer.from(bytes).fill(0x55, 8192, Math.floor(bytes.length * 0.7));
  const damages: [{ digest: string }, (bytes: Buffer) => Buffer | undefined][] = [
    [disk[0], (bytes) => bytes.subarray(0, 100_000)],
    [disk[1], () => undefined],
    [memory.state, flipMiddle],
    // Its index is whole, so only the guest's reads find this.
    [memory.layers[0], flipMiddle],
  ];
  for (const [{ digest }, damage] of damages) {
    const path = join(server.directory, "repository/blobs", digest.replace(":", "/"));
    const whole = await readFile(path);
    const replace = async (bytes?: Buffer) => rm(path, { force: true }).then(() => bytes && writeFile(path, bytes));
    await server.varve("gc");
    await replace(damage(whole));
    expect(await server.cli(["start"])).toEqual(oneLine(new RegExp(`${digest.slice(7)}.*from a backup`)));
    expect(await server.footprint()).toEqual({ vms: 0, devices: 0, folders: 0 });
    await replace(whole);
  }
  expect(await sh(await Sandbox.create(server.sdk), "echo mended")).toBe("mended");
});

test("SIGTERM leaves sandboxes running, and stop pauses them and ends everything", async () => {
  await using server = await TestServer.start({ args: ["--pool-size", "1"] });
  const sandbox = await Sandbox.create(server.sdk);
  await startKeeper(sandbox);
  await askKeeper(sandbox, "put a 1");
  await eventually(() => expect(vmsOf(server.directory)).toHaveLength(2));
  expect(await server.signal("SIGTERM")).toBe(0);
  const running = vmsOf(server.directory);
  expect(running).toHaveLength(1);

  await server.launch();
  expect(await askKeeper(sandbox, "put b 2")).toBe("a=1 b=2");
  expect(vmsOf(server.directory)).toContainEqual(running[0]);

  expect(await server.varve("stop", "--data-dir", server.directory)).toBe("Stopped. Sandboxes paused: 1.");
  await eventually(() => expect([...processesOf(server.directory), ...mountsUnder(server.directory)]).toEqual([]));
  await server.launch();
  expect(JSON.parse(await server.varve("ls"))).toMatchObject([{ state: "paused", safety: { powerLoss: true } }]);
  expect(await askKeeper(await sandbox.connect())).toBe("a=1 b=2");
});
