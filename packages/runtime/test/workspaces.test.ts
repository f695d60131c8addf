import { hash } from "node:crypto";
import { globSync } from "node:fs";
import { mkdir, mkdtempDisposable, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { pino } from "pino";
import { afterEach, expect, test, vi } from "vitest";
import { Background } from "../src/async/background.ts";
import type { Host } from "../src/machine/host.ts";
import type { Machine } from "../src/machine/machine.ts";
import { ExportServer } from "../src/workspaces/export-server.ts";
import { parseWorkspaces } from "../src/workspaces/options.ts";
import { Workspaces } from "../src/workspaces/workspaces.ts";

vi.mock("../src/workspaces/rclone.ts", async (original) => ({ ...(await original()), findRclone: () => "rclone" }));
afterEach(() => {
  vi.restoreAllMocks();
});

/** Its rclone never comes up, as when S3 does not answer. */
async function withSilentBucket() {
  const start = vi.spyOn(ExportServer.prototype, "start").mockReturnValue(new Promise(() => {}));
  const resources = new AsyncDisposableStack();
  const root = resources.use(await mkdtempDisposable(join(tmpdir(), "varve-workspaces-"))).path;
  const warnings: string[] = [];
  const logger = pino({}, { write: (line) => warnings.push(JSON.parse(line).msg) });
  const host = { logger, background: resources.use(new Background(logger)), store: { directory: { root } } };
  const workspaces = new Workspaces(host as unknown as Host, ["runs=s3://bucket"]);
  return Object.assign(resources, { root, workspaces, warnings, start });
}

test("an S3 workspace has the form that its exports' records hold", () => {
  const parsed = parseWorkspaces(["acme/runs=s3://bucket/a%23b/c/?region=north&endpoint=http://s3.test"]);
  expect(JSON.stringify([...parsed])).toBe(
    '[["acme/runs",{"bucket":"bucket","prefix":"a#b/c","endpoint":"http://s3.test","region":"north"}]]',
  );
});

test.each(["s3://bucket/runs#1", "s3://bucket/#", "s3://bucket/100%", "s3://:secret@bucket"])(
  "%s is refused",
  (place) => expect(() => parseWorkspaces([`runs=${place}`])).toThrow("must have the form s3://BUCKET"),
);

test("a mount does not wait for ever for its workspace", async () => {
  await using node = await withSilentBucket();
  const real = setTimeout;
  vi.spyOn(globalThis, "setTimeout").mockImplementation((callback, ms = 0) => real(callback, ms / 1000));
  const mounting = node.workspaces.mount("default", {} as Machine, "runs", { path: "/runs" }).catch((error) => error);
  expect(await mounting).toMatchObject({ code: "UNAVAILABLE", message: expect.stringContaining("runs was not ready") });
});

/** The folder of an export of the bucket, as an earlier server left it with one file. */
async function leaveExport(root: string, subPath: string, { Dirty = true, damaged = false } = {}): Promise<string> {
  const location = { bucket: "bucket", prefix: "" };
  const folder = join(root, "workspaces", hash("sha256", JSON.stringify([location, subPath, false])).slice(0, 32));
  const files = {
    "export.json": damaged ? "" : JSON.stringify({ version: 1, location, subPath, readOnly: false }),
    "cache/vfsMeta/file": JSON.stringify({ Dirty }),
    "cache/vfs/file": "written",
    "cache/serve-nfs-handle-cache-disk/handle": "file",
  };
  for (const [path, text] of Object.entries(files)) {
    await mkdir(dirname(join(folder, path)), { recursive: true });
    await writeFile(join(folder, path), text);
  }
  return folder;
}

test("neither a damaged export nor a silent one holds up the others' unsent writes", async () => {
  await using node = await withSilentBucket();
  const damaged = await leaveExport(node.root, "", { damaged: true });
  for (const subPath of ["a", "b"]) await leaveExport(node.root, subPath);
  node.workspaces.finishUploads();
  await vi.waitFor(() => expect([node.start.mock.calls.length, node.warnings.length]).toEqual([2, 1]), 10_000);
  expect(node.warnings[0]).toContain(damaged);
});

test("an idle export loses the copies that it has passed on, and keeps its handles and unsent writes", async () => {
  await using node = await withSilentBucket();
  const sent = await leaveExport(node.root, "sent", { Dirty: false });
  const unsent = await leaveExport(node.root, "unsent");
  node.workspaces.finishUploads();
  await vi.waitFor(() => {
    expect(globSync("**/{file,handle}", { cwd: sent })).toEqual(["cache/serve-nfs-handle-cache-disk/handle"]);
    expect(node.start).toHaveBeenCalledOnce();
  }, 10_000);
  expect(globSync("**/{file,handle}", { cwd: unsent })).toHaveLength(3);
});
