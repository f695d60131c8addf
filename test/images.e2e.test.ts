import { randomBytes } from "node:crypto";
import { readFileSync } from "node:fs";
import { mkdtempDisposable, readdir, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { writeOciLayout } from "@varve/oci-lazy";
import { Sandbox } from "e2b";
import { afterAll, beforeAll, expect, test, vi } from "vitest";
import { startRegistry } from "../packages/oci-lazy/test/support/registry.ts";
import { ensureBaseImage } from "../packages/runtime/src/host/base-image.ts";
import { defaultCacheDirectory } from "../packages/runtime/src/host/cache.ts";
import { sh } from "./support/guests.ts";
import { busybox, layer } from "./support/layers.ts";
import { output } from "./support/run.ts";
import { TestServer } from "./support/server.ts";

const cleanup = new AsyncDisposableStack();
let server: TestServer;
let directory: string;
beforeAll(async () => {
  directory = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-images-"))).path;
  vi.stubEnv("REGISTRY_AUTH_FILE", join(directory, "auth.json"));
  server = cleanup.use(await TestServer.start());
});
afterAll(() => cleanup.disposeAsync());

test("a BusyBox image becomes a template that runs commands, and pulling it again boots nothing", async () => {
  const config = { env: ["PATH=/bin", "COLOUR=deep blue"], user: "70000:70001", workingDir: "/srv/app" };
  await writeOciLayout(join(directory, "tiny"), { layers: [busybox()], config });
  const pull = () =>
    server.cli(["pull", "oci:tiny", "--name", "tiny", "--memory", "256", "--cpu", "2"], { cwd: directory });
  const [first, second] = await Promise.all([pull(), pull()]);
  expect([first.status, second.stdout]).toEqual([0, first.stdout]);
  expect((first.stderr + second.stderr).match(/Booting/g)).toHaveLength(1);

  const id = await server.varve("start", "tiny");
  await server.varve("pause", id);
  const facts = await server.varve("exec", id, "sh", "-c", 'busybox id; pwd; echo "$COLOUR"; busybox nproc');
  expect(facts).toBe("uid=70000 gid=70001 groups=70001\n/srv/app\ndeep blue\n2");
});

test("an image's ENV, USER and WORKDIR reach the SDK's login shell, and its base is not converted again", async () => {
  const layout = join(directory, "derived");
  await output("cp", ["-a", await ensureBaseImage({ directory: defaultCacheDirectory(), report: () => {} }), layout]);
  const blob = (digest: string) => join(layout, "blobs", digest.replace(":", "/"));
  const read = (path: string) => JSON.parse(readFileSync(path, "utf8"));
  const { layers } = read(blob(read(join(layout, "index.json")).manifests[0].digest));
  await writeOciLayout(layout, {
    tag: "tool",
    layers: [
      ...layers.map(({ digest }: { digest: string }) => blob(digest)),
      layer({ "opt/tool/bin/tool": "#!/bin/sh\necho tool" }),
    ],
    config: { env: ["PATH=/opt/tool/bin:/usr/bin:/bin", "MODE=a b"], user: "root", workingDir: "/opt/tool" },
  });
  const converted = async () => (await readdir(join(server.directory, "repository/images"))).length;
  const before = await converted();
  await server.varve("pull", `oci:${layout}:tool`, "--name", "team/tool:v1.0");
  expect(await converted()).toBe(before + 1);

  const sandbox = await Sandbox.create("team/tool:v1.0", server.sdk);
  expect(await sh(sandbox, 'tool; whoami; pwd; echo "$MODE"')).toBe("tool\nroot\n/opt/tool\na b");
  expect((await sandbox.commands.run("tool", { user: "user" })).stdout).toBe("tool\n");
});

test("an overlaybd image starts from its private registry without a pull, and grows on request", async () => {
  const htpasswd = join(directory, "htpasswd");
  await output("htpasswd", ["-Bbc", htpasswd, "agent", "open-sesame"]);
  await using registry = await startRegistry({ auth: { htpasswd: { realm: "test", path: htpasswd } } });
  await writeFile(
    join(directory, "auth.json"),
    JSON.stringify({ auths: { [registry.host]: { auth: btoa("agent:open-sesame") } } }),
  );
  const unread = randomBytes(64 * 2 ** 20);
  await writeOciLayout(join(directory, "large"), { layers: [busybox(), layer({ unread, note: "lazy" })] });
  const reference = `${registry.host}/large:overlaybd`;
  await server.varve("image", "convert", `oci:${directory}/large`, `docker://${reference}`);

  const usage = async () => JSON.parse(await server.varve("df", "--json"));
  const before = await usage();
  await server.varve("pull", reference, "--name", "lazy", "--memory", "256", "--disk-size", "100GiB");
  const id = await server.varve("start", "lazy");
  const [note, blocks] = (
    await server.varve("exec", id, "sh", "-c", "busybox cat /note; echo; busybox stat -fc %b /")
  ).split("\n");
  expect(note).toBe("lazy");
  expect(Number(blocks) * 4096).toBeGreaterThan(95 * 2 ** 30);
  const after = await usage();
  expect(after.repository.byKind.image).toEqual(before.repository.byKind.image);
  expect(after.local.cacheBytes).toBeLessThan(unread.length / 4);
  await server.varve("rm", id);
  await server.varve("template", "rm", "lazy");
});

test("a pull that fails names its cause, binds no name and leaves nothing", async () => {
  await server.killAll();
  await writeOciLayout(join(directory, "small"), { layers: [busybox()] });
  const cases: [string[], RegExp][] = [
    [[`oci:${directory}/missing`, "--name", "broken"], /was not found/],
    [[`oci:${directory}/small`, "--name", "broken", "--memory", "8"], /from 128 MiB/],
    [[`oci:${directory}/small`, "--name", "Not a name"], /A name is/],
  ];
  for (const [args, cause] of cases) {
    const { status, stderr } = await server.cli(["pull", ...args]);
    expect([status, stderr.split("\n").length, stderr]).toEqual([1, 2, expect.stringMatching(cause)]);
  }
  expect((await server.request("GET", "/templates/aliases/broken")).status).toBe(404);
  expect(await server.footprint()).toEqual({ vms: 0, devices: 0, folders: 0 });
  expect(await readdir(join(server.directory, "scratch"))).toEqual(["initramfs"]);
});
