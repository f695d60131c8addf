import { globSync, readFileSync, readlinkSync } from "node:fs";
import { chown, mkdir, mkdtempDisposable, readdir, readFile, stat, symlink, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { GetObjectCommand, ListObjectsV2Command, PutObjectCommand } from "@aws-sdk/client-s3";
import { Sandbox } from "e2b";
import { afterAll, afterEach, beforeAll, describe, expect, test } from "vitest";
import { eventually, forkOf, sh } from "./support/guests.ts";
import { vmsOf } from "./support/leftovers.ts";
import { BUCKET, Minio, whyNoMinio } from "./support/minio.ts";
import { TestServer } from "./support/server.ts";
import { mount, unmount } from "./support/volumes.ts";

const OWNER = 4321;

// rclone comes from the same place as MinIO.
describe.skipIf(whyNoMinio())(`shared workspaces ${whyNoMinio() ?? ""}`, () => {
  const resources = new AsyncDisposableStack();
  let server: TestServer;
  let minio: Minio;
  let outside: string;
  let shared: string;

  beforeAll(async () => {
    outside = resources.use(await mkdtempDisposable(join(tmpdir(), "varve-workspace-"))).path;
    shared = join(outside, "shared");
    await mkdir(shared);
    await chown(shared, OWNER, OWNER);
    await writeFile(join(outside, "secret"), "kept");
    minio = resources.use(await Minio.start());
    const workspaces = [
      `files=${shared}`,
      `bucket=s3://${BUCKET}/inside?endpoint=${minio.endpoint}`,
      `acme/theirs=${outside}`,
      `acme/files=${shared}`,
    ];
    server = resources.use(
      await TestServer.start({ args: workspaces.flatMap((one) => ["--workspace", one]), env: minio.env }),
    );
  });
  afterEach(() => server.killAll());
  afterAll(() => resources.disposeAsync());

  const create = (volumeMounts = {}) => Sandbox.create({ ...server.sdk, timeoutMs: 900_000, volumeMounts });
  const sendOddNames = async (sandbox: Sandbox): Promise<string> => {
    await sandbox.files.write("names.py", await readFile(join(import.meta.dirname, "support/nfs-names.py"), "utf8"));
    return sh(sandbox, "python3 -S names.py");
  };

  test("many sandboxes work in a directory, through a pause, a fork and a restart", async () => {
    await writeFile(join(shared, "given"), "by the host");
    const first = await create({ "/work": "files" });
    expect(await sh(first, "cd /work; mkdir part; echo 1 >part/one; ln -s given link; cat link")).toBe("by the host");
    await first.pause();
    await first.connect();
    const [second] = await forkOf(first, 1);
    expect((await second.getInfo()).volumeMounts).toEqual([{ name: "files", path: "/work" }]);
    // The directory has an older version when the crash comes. Nobody may see that one afterwards.
    await sh(second, ": >/work/part/two");
    await eventually(() => stat(join(shared, "part/two")));
    await sh(second, "echo 2 >/work/part/two");
    await server.crashAndRestart();
    expect(await sh(first, "cat /work/part/one /work/part/two")).toBe("1\n2");
    expect(await readFile(join(shared, "part/two"), "utf8")).toBe("2\n");
    expect(await stat(join(shared, "part/two"))).toMatchObject({ uid: OWNER });

    const port = await sh(second, "grep -oP ',port=\\K\\d+' /proc/mounts");
    expect(await unmount(server, second, "/work")).toBe("ok");
    await expect(sh(second, `exec 3<>/dev/tcp/192.0.0.1/${port}`)).rejects.toThrow();
    expect(await mount(server, second, { name: "theirs", path: "/work" })).toMatch(/^404 /);
    expect(await mount(server, second, { name: "files", path: "/work", subPath: "part", readOnly: true })).toBe("ok");
    const writing = "sudo mount -o remount,rw /work; ls /work; touch /work/three 2>/dev/null || echo refused";
    expect(await sh(second, writing)).toBe("one\ntwo\nrefused");

    const user = await first.commands.run("exec 3>/work/open; echo kept >&3; echo ready; read", {
      background: true,
      stdin: true,
    });
    await eventually(() => expect(user.stdout).toBe("ready\n"));
    await expect(server.varve("volume", "unmount", first.sandboxId, "/work")).rejects.toThrow(/is in use/);
    await server.varve("volume", "unmount", first.sandboxId, "/work", "--force");
    await server.varve("volume", "mount", first.sandboxId, "files", "/work", "--read-only");
    await eventually(async () => expect(await sh(first, "cat /work/open")).toBe("kept"));
    await user.disconnect();
  });

  test("a mount that a crash cuts off is undone, and can be made again", async () => {
    const sandbox = await create();
    const request = { name: "files", path: "/work" };
    // With rclone running already, the server is soon waiting for the guest.
    expect(await mount(server, sandbox, { name: "files", path: "/other" })).toBe("ok");
    const [{ pid }] = vmsOf(server.directory);
    process.kill(pid, "SIGSTOP");
    const cut = mount(server, sandbox, request).catch(() => "cut");
    await setTimeout(500);
    await server.signal("SIGKILL");
    process.kill(pid, "SIGCONT");
    await server.launch();
    expect(await cut).toBe("cut");
    expect((await sandbox.getInfo()).volumeMounts).toEqual([{ name: "files", path: "/other" }]);
    expect(await mount(server, sandbox, request)).toBe("ok");
    expect(await sh(sandbox, "echo sent >/work/again; grep -c ' /work ' /proc/mounts")).toBe("1");
    await eventually(async () => expect(await readFile(join(shared, "again"), "utf8")).toBe("sent\n"));
  });

  test("another team's snapshot comes with no workspace, not even one's own of that name", async () => {
    const apiKey = await server.varve("key", "create", "acme");
    const theirs = await Sandbox.create({ ...server.sdk, apiKey, volumeMounts: { "/work": "files" } });
    const admins = await Sandbox.create((await theirs.createSnapshot()).snapshotId, server.sdk);
    expect((await admins.getInfo()).volumeMounts).toEqual([]);
    expect(await sh(admins, "ls -A /work")).toBe("");
  });

  test("no name or link leads out of a directory", async () => {
    await symlink(outside, join(shared, "planted"));
    const sandbox = await create({ "/work": "files" });
    await sh(sandbox, `ln -s ${outside} /work/own || readlink /work/own`);
    expect(await sendOddNames(sandbox)).toBe("create True");
    await eventually(async () =>
      expect(await readdir(shared)).toEqual(expect.arrayContaining(["escaped", "own.rclonelink"])),
    );
    expect((await readdir(outside)).sort()).toEqual(["secret", "shared"]);

    const rclones = globSync("/proc/[0-9]*").flatMap((task) => {
      try {
        if (!readFileSync(`${task}/cmdline`, "utf8").startsWith("/rclone\0")) return [];
        const mounts = readFileSync(`${task}/mounts`, "utf8").match(/(?<=^\S+ )\S+/gm);
        return { sharesNetwork: readlinkSync(`${task}/ns/net`) === readlinkSync("/proc/self/ns/net"), mounts };
      } catch {
        return [];
      }
    });
    expect(rclones).not.toEqual([]);
    const mounts = ["/", "/rclone", "/usr", "/lib", "/lib64", "/workspace"];
    for (const rclone of rclones) expect(rclone).toEqual({ sharesNetwork: false, mounts });
  });

  test("an S3 prefix is a directory too, and nothing beside it is reached", async () => {
    const put = (Key: string) => minio.client.send(new PutObjectCommand({ Bucket: BUCKET, Key, Body: Key }));
    await Promise.all(["inside/given", "secret"].map(put));
    const sandbox = await create({ "/work": "bucket" });
    expect(await sendOddNames(sandbox)).toBe("create True");
    expect(await sh(sandbox, "mkdir /work/out; echo result >/work/out/f; cat /work/given")).toBe("inside/given");
    await sandbox.kill();
    await eventually(async () => {
      const { Body } = await minio.client.send(new GetObjectCommand({ Bucket: BUCKET, Key: "inside/out/f" }));
      expect(await Body?.transformToString()).toBe("result\n");
    });
    const { Contents = [] } = await minio.client.send(new ListObjectsV2Command({ Bucket: BUCKET }));
    expect(Contents.map(({ Key = "" }) => Key).filter((key) => !key.startsWith("inside/"))).toEqual(["secret"]);
  });
});
