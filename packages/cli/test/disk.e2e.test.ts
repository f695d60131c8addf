import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { mkdir, mkdtemp, open, readFile, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";
import { writeOciLayout } from "@varve/oci-lazy";
import { BlockDaemon } from "@varve/ublk";
import { afterAll, expect, test } from "vitest";

const run = promisify(execFile);
const VARVE = join(import.meta.dirname, "../../../bin/varve");
const cwd = await mkdtemp(join(tmpdir(), "varve-disk-"));
const daemonOptions = { directory: join(cwd, "data", "block") };

afterAll(async () => {
  await (await BlockDaemon.start(daemonOptions)).shutdown();
  await rm(cwd, { recursive: true });
});

async function disk(...args: string[]): Promise<string> {
  const env = { ...process.env, VARVE_DATA_DIR: "data" };
  return (await run(VARVE, ["disk", ...args], { cwd, env })).stdout.trimEnd();
}

const failure = (message: RegExp) => ({ code: 1, stderr: expect.stringMatching(message) });

test("ls starts nothing where nothing was ever attached", async () => {
  expect(await disk("ls", "--json")).toBe("[]");
  expect(existsSync(join(cwd, "data"))).toBe(false);
});

test("an image is attached, changed, snapshotted, detached, and attached again with its snapshot", async () => {
  await mkdir(join(cwd, "tree"));
  await writeFile(join(cwd, "tree", "greeting"), "hello");
  await run("tar", ["-cf", "tree.tar", "-C", "tree", "."], { cwd });
  await writeOciLayout(join(cwd, "layout"), { layers: [join(cwd, "tree.tar")], tag: "v1" });

  const path = await disk("attach", "oci:layout:v1", "--upper", "upper", "--size", "1GiB");
  expect((await run("debugfs", ["-R", "cat greeting", path])).stdout).toBe("hello");
  await run("debugfs", ["-w", "-R", "write tree/greeting copy", path], { cwd });
  expect(await disk("ls")).toMatch(/^ID +SIZE +LAYERS +UPPER +PATH\n\w{8} +1 GiB +1 +\/\S+\/upper +\/\S+$/);
  expect(await disk("snapshot", path, "first.layer")).toBe(join(cwd, "first.layer"));
  expect(JSON.parse(await disk("snapshot", path, "second.layer", "--json"))).toEqual({ path: null });
  await disk("detach", path);
  expect(existsSync(path)).toBe(false);

  const again = JSON.parse(await disk("attach", "oci:layout:v1", "first.layer", "--size", "1GiB", "--json"));
  expect((await run("debugfs", ["-R", "cat copy", again.path])).stdout).toBe("hello");
  await disk("detach", again.id.slice(0, 8));
  expect(await disk("ls", "--json")).toBe("[]");
});

test("an empty disk keeps its data in its upper, and is not detached while in use", async () => {
  const path = await disk("attach", "--size", "1MiB", "--upper", "empty");
  {
    await using file = await open(path, "r+");
    await disk("upgrade");
    await file.write("kept");
    await expect(disk("detach", path)).rejects.toMatchObject(failure(/^varve: Cannot detach .* open/));
  }
  await disk("detach", path);
  const again = await disk("attach", "--upper", "empty");
  expect((await readFile(again)).toString("latin1", 0, 4)).toBe("kept");
  await disk("detach", again);
});

test("a server's devices are neither listed nor detached", async () => {
  await using daemon = await BlockDaemon.start(daemonOptions);
  const { id } = await daemon.attach({ kind: "disk", lowers: [], size: 512, label: "a sandbox" });
  expect(await disk("ls", "--json")).toBe("[]");
  await expect(disk("detach", id)).rejects.toMatchObject(failure(/^varve: No disk is attached as .*disk ls/));
  await daemon.detach(id);
});

test("bad sources get one line that names them", async () => {
  await writeFile(join(cwd, "notes.txt"), "not a layer");
  await expect(disk("attach", "./missing.layer")).rejects.toMatchObject(failure(/^varve: .*missing\.layer.*\n$/));
  await expect(disk("attach", "notes.txt")).rejects.toMatchObject(failure(/^varve: .*notes\.txt.*\n$/));
  await expect(disk("attach")).rejects.toMatchObject(failure(/^varve: .*needs a size.*\n$/));
});
