import { randomBytes } from "node:crypto";
import { link, mkdir, mkdtempDisposable, symlink, writeFile } from "node:fs/promises";
import { createServer, type RequestListener } from "node:http";
import { availableParallelism, tmpdir } from "node:os";
import { join } from "node:path";
import { writeOciLayout } from "@varve/oci-lazy";
import { type BuildOptions, Sandbox, Template, type TemplateClass, waitForFile } from "e2b";
import { afterAll, beforeAll, expect, test } from "vitest";
import { type Registry, startRegistry } from "../packages/oci-lazy/test/support/registry.ts";
import { eventually, sh } from "./support/guests.ts";
import { busybox } from "./support/layers.ts";
import { OUTSIDE, TestNetwork } from "./support/network.ts";
import { python } from "./support/python.ts";
import { output, run } from "./support/run.ts";
import type { TestServer } from "./support/server.ts";

const SHAPE = { cpuCount: 1, memoryMB: 256 };
const LOGIN = { username: "robot", password: randomBytes(12).toString("hex") };
const LARGE = randomBytes(700_000);

const cleanup = new AsyncDisposableStack();
let server: TestServer;
let registry: Registry;
let directory: string;
let image: string;

/** Stands in for the AWS service that gives registry logins. */
const ecr: RequestListener = (request, response) => {
  const isKnown = request.headers.authorization?.includes("Credential=AKIDTEST/");
  const authorizationToken = btoa(`${LOGIN.username}:${LOGIN.password}`);
  response.writeHead(isKnown ? 200 : 400).end(JSON.stringify({ authorizationData: [{ authorizationToken }] }));
};

beforeAll(async () => {
  directory = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-templates-"))).path;
  const path = (name: string): string => join(directory, name);
  image = `oci:${path("image")}`;
  await writeOciLayout(path("image"), { layers: [busybox()], config: { env: ["PATH=/bin", "FROM_IMAGE=1"] } });
  await mkdir(path("app/deep"), { recursive: true });
  await writeFile(path("app/a.txt"), "alpha");
  await writeFile(path("app/deep/large.bin"), LARGE);
  await link(path("app/a.txt"), path("app/deep/same"));
  await symlink("../a.txt", path("app/deep/link"));

  await writeFile(path("htpasswd"), await output("htpasswd", ["-Bbn", LOGIN.username, LOGIN.password]));
  registry = cleanup.use(await startRegistry({ auth: { htpasswd: { realm: "r", path: path("htpasswd") } } }));
  const auth = btoa(`${LOGIN.username}:${LOGIN.password}`);
  await writeFile(path("auth.json"), JSON.stringify({ auths: { [registry.host]: { auth } } }));
  const copy = ["copy", "--preserve-digests", "--dest-tls-verify=false", "--authfile", path("auth.json")];
  await output("skopeo", [...copy, image, `docker://${registry.host}/private/app`]);

  // The server has no way out of this network.
  const network = cleanup.use(await TestNetwork.start());
  network.onRequest = (_, response) => response.end("from outside\n");
  network.bring(network.host, registry.port);
  network.serve(network.outside, 81, createServer(ecr));
  const logins = { REGISTRY_AUTH_FILE: path("auth.json"), AWS_ENDPOINT_URL_ECR: `http://${OUTSIDE.public}:81` };
  server = cleanup.use(await network.startServer({ env: { ...logins, VARVE_TEAM_REGISTRIES: registry.host } }));
});
afterAll(() => cleanup.disposeAsync());

const start = () => Template({ fileContextPath: directory });

function app(last: string, from = start().fromImage(image)): TemplateClass {
  return from
    .setEnvs({ TOKEN: "build-only", PATH: "/opt/bin:$PATH" })
    .setWorkdir("/srv")
    .copy("app", "code")
    .runCmd("busybox cat /proc/sys/kernel/random/uuid > stamp; busybox sleep 1000 & echo made a stamp")
    .runCmd(`busybox mkdir /run/service && busybox wget -qO- ${OUTSIDE.public}`, { user: "root" })
    .setUser("worker")
    .runCmd(last)
    .setStartCmd('echo "$TOKEN $PATH $$" > /tmp/started; exec busybox sleep 1000', waitForFile("/tmp/started"));
}

async function build(template: TemplateClass, name: string, options: Omit<BuildOptions, "alias"> = {}) {
  const lines: string[] = [];
  const onBuildLogs = ({ message }: { message: string }) => void lines.push(message);
  const info = await Template.build(template, name, { ...SHAPE, ...server.sdk, onBuildLogs, ...options });
  return { ...info, log: lines.join("\n") };
}

const snapshotOf = async (name: string): Promise<string> => (await server.get(`/snapshots/${name}`)).snapshotID;
const IDLE = { vms: 0, devices: 0, folders: 0 };

async function keyOf(team: string): Promise<{ apiKey: string }> {
  const { key } = (await (await server.request("POST", "/varve/keys", { team })).json()) as { key: string };
  return { apiKey: key };
}

const FIRST = "echo one > ~/version";

test("eight workers check for a name and build it, and one build runs", async () => {
  const worker = async () => {
    const existed = await Template.exists("app");
    const built = await build(app(FIRST), "app");
    return { existed, exists: await Template.exists("app"), ...built };
  };
  const workers = await Promise.all(Array.from({ length: 8 }, worker));
  expect(workers.map(({ existed, exists }) => [existed, exists])).toEqual(Array(8).fill([false, true]));
  expect(new Set(workers.map(({ templateId }) => templateId)).size).toBe(1);
  const logs = await Promise.all(
    workers.map(({ buildId }) => server.get(`/templates/app/builds/${buildId}/logs?limit=1000`)),
  );
  // The times are equal too, so there was one run.
  expect(logs).toEqual(Array(8).fill(logs[0]));
  expect(workers[0].log).toMatch(/Could not add sudo, bash, .*\[4\/7\] RUN.*\nmade a stamp\n.*\nfrom outside\n/s);
  expect(workers[0].log).not.toContain("build-only");

  const sandbox = await Sandbox.create(workers[0].templateId);
  const [token, path, pid] = (await sandbox.files.read("/tmp/started")).trim().split(" ");
  expect([token, path]).toEqual(["build-only", "/opt/bin:/bin"]);
  const facts = `busybox whoami; pwd; echo "$FROM_IMAGE-$TOKEN"; busybox pidof busybox | busybox grep -cw ${pid}
    busybox stat -c '%U %h' code/a.txt; busybox cat code/deep/link; echo; echo /run/service/`;
  expect((await sh(sandbox, facts)).split("\n")).toEqual([
    "worker",
    "/srv",
    "1-",
    "1",
    "user 2",
    "alpha",
    "/run/service/",
  ]);
  expect(LARGE.equals(await sandbox.files.read("/srv/code/deep/large.bin", { format: "bytes" }))).toBe(true);
  expect(await sandbox.files.exists("/run/service")).toBe(true);
  expect(await sandbox.files.read("/etc/sudoers.d/user")).toContain("NOPASSWD");
  await sandbox.kill();
});

test("an unchanged rebuild boots nothing, under any name", async () => {
  const before = await snapshotOf("app");
  const [same, other] = [await build(app(FIRST), "app"), await build(app(FIRST), "twin:v1")];
  for (const { log } of [same, other]) expect(log).toMatch(/^(?!.*Booting).*Nothing has changed/s);
  expect([await snapshotOf("app"), await snapshotOf(`app:${same.buildId}`)]).toEqual([before, before]);
  expect(await Promise.all(["twin", "twin:v1", "twin:v2"].map((name) => Template.exists(name)))).toEqual([
    true,
    true,
    false,
  ]);
  expect((await server.request("DELETE", `/templates/${other.templateId}`)).status).toBe(204);
  expect([await Template.exists("twin"), await snapshotOf("app")]).toEqual([false, before]);
});

test("a team reads a private image only with credentials of its own, which are not kept", async () => {
  const [colleague, stranger] = [await keyOf("default"), await keyOf("strangers")];
  const name = `${registry.host}/private/app`;
  const aws = { accessKeyId: "AKIDTEST", secretAccessKey: LOGIN.password, region: "eu-west-1" };
  for (const from of [start().fromImage(name, LOGIN), start().fromAWSRegistry(name, aws)])
    expect((await build(app(FIRST, from), "private", colleague)).log).toContain("Nothing has changed");

  const refusalOf = (from: TemplateClass) => build(from, "private", stranger).catch((error) => error.message);
  expect(await refusalOf(start().fromImage(name))).toMatch(/private or does not exist/);
  expect(await refusalOf(start().fromImage(name, { ...LOGIN, password: "wrong" }))).toMatch(/Check the credentials/);
  expect(await refusalOf(start().fromImage(image))).toMatch(/Only an admin key may name the server's files/);
  expect(await refusalOf(start().fromImage(`localhost:${registry.port}/private/app`, LOGIN))).toMatch(
    /internal address/,
  );
  expect(await refusalOf(start().fromTemplate("app"))).toMatch(/not found/);
  expect(await Template.exists("private", stranger)).toBe(false);
  await expect(build(start().fromImage(name), "base", colleague)).rejects.toThrow(/only an admin key/);

  const places = ["repository", "records.sqlite", "records.sqlite-wal"].map((name) => join(server.directory, name));
  expect((await run("grep", ["-rlF", LOGIN.password, ...places])).status).toBe(1);
  expect(server.log).not.toContain(LOGIN.password);
});

test("a failed step names itself and leaves the last build in use, and a mended one runs alone", async () => {
  const before = await snapshotOf("app");
  await expect(build(app("echo it broke >&2; exit 3"), "app")).rejects.toThrow(
    /\[7\/7\] RUN echo it broke.*exited with 3.*\nit broke$/s,
  );
  expect([await snapshotOf("app"), await server.footprint()]).toEqual([before, IDLE]);

  const old = await Sandbox.create("app");
  const { log } = await build(app("echo two > ~/version"), "app");
  expect(log.match(/^CACHED$/gm)).toHaveLength(6);
  await server.varve("gc");
  const fresh = await Sandbox.create("app");
  const read = (sandbox: Sandbox) => sh(sandbox, "busybox cat ~/version /srv/stamp");
  expect(await read(old)).toMatch(/^one\n/);
  expect(await read(fresh)).toBe((await read(old)).replace("one", "two"));
  await server.killAll();
});

test("logs come live, excess builds queue, and a crash marks them all failed", async () => {
  const info = await Template.buildInBackground(app("echo under way; busybox sleep 1000"), "cut", SHAPE);
  const status = () => Template.getBuildStatus(info);
  await eventually(async () => expect((await status()).logEntries.at(-1)?.message).toBe("under way"));
  expect([(await status()).status, await Template.exists("cut")]).toEqual(["building", false]);
  const slots = Math.max(2, Math.floor(availableParallelism() / 2));
  for (let count = 1; count <= slots; count++) {
    const { templateId, buildId } = await Template.buildInBackground(app(`busybox sleep 10${count}`), "more", SHAPE);
    await eventually(async () => {
      const { logEntries } = await Template.getBuildStatus({ templateId, buildId });
      expect(logEntries.at(-1)?.message).toMatch(count < slots ? /^\[7\/7\]/ : /^Queued behind/);
    });
  }
  await server.crashAndRestart();
  expect((await server.get("/templates/more")).builds).toMatchObject(Array(slots).fill({ status: "error" }));
  expect(await status()).toMatchObject({
    status: "error",
    reason: { message: expect.stringMatching(/server stopped/) },
  });
  expect([await Template.exists("cut"), await server.footprint()]).toEqual([false, IDLE]);
});

test("Python's SDK builds and tags", async () => {
  const script = join(import.meta.dirname, "support/template_check.py");
  expect(await python([script, image, directory], { env: server.env })).toBe("/srv/a.txt user 600");
});

test("E2B's command line builds from the default image offline, lists, publishes and deletes", async () => {
  const env = { ...server.env, NO_UPDATE_NOTIFIER: "1", NO_COLOR: "1", HOME: directory };
  const program = join(import.meta.dirname, "../node_modules/.bin/e2b");
  const e2b = (...args: string[]) => output(program, ["template", ...args], { env, cwd: directory });
  await writeFile(join(directory, "e2b.Dockerfile"), "FROM e2bdev/base\nUSER user\nRUN sudo touch /by-sudo\n");
  expect(await e2b("create", "usual", "--memory-mb", "256", "--cpu-count", "1")).toMatch(
    /e2bdev\/base is out of reach/,
  );
  const listed: { templateID: string; aliases: string[] }[] = JSON.parse(await e2b("list", "--format", "json"));
  const usual = listed.find(({ aliases }) => aliases.includes("usual"));
  expect(usual).toMatchObject({ buildStatus: "ready", memoryMB: 256, public: false });

  const id = usual?.templateID ?? "";
  const stranger = await keyOf("strangers");
  await expect(Sandbox.create(id, stranger)).rejects.toThrow(/not found/);
  await e2b("publish", id, "--yes");
  const sandbox = await Sandbox.create(id, stranger);
  expect(await sandbox.files.exists("/by-sudo")).toBe(true);
  await sandbox.kill();
  await expect(Template.assignTags(id, "mine", stranger)).rejects.toThrow(/only its team/);
  await e2b("delete", id, "--yes");
  expect(await Template.exists("usual")).toBe(false);
});

test("deleting a template ends its build, and a bad step is refused before one starts", async () => {
  const registered = await server.request("POST", "/v3/templates", { name: "doomed", ...SHAPE });
  const { templateID, buildID } = (await registered.json()) as Record<string, string>;
  const begin = (step: object) =>
    server.request("POST", `/v2/templates/${templateID}/builds/${buildID}`, { fromTemplate: "base", steps: [step] });
  expect(await (await begin({ type: "COPY", args: ["a", "b"] })).json()).toMatchObject({
    code: 400,
    message: expect.stringMatching(/^steps\.0/),
  });
  expect((await begin({ type: "RUN", args: ["sleep 1000"] })).status).toBe(202);
  await eventually(async () => expect((await server.footprint()).vms).toBe(1));
  expect((await server.request("DELETE", "/templates/doomed")).status).toBe(204);
  await eventually(async () => expect(await server.footprint()).toEqual(IDLE));
  expect((await server.request("GET", "/templates/doomed")).status).toBe(404);
});

test("a built-in template exists before it is made, and is listed once it is", async () => {
  await server.varve("prepare", "base");
  const stranger = await keyOf("strangers");
  expect(await Template.exists("desktop", stranger)).toBe(true);
  const listed = await fetch(`${server.url}/v2/templates`, { headers: { "x-api-key": stranger.apiKey } });
  expect(await listed.json()).toMatchObject([{ names: ["base"], public: true, buildStatus: "ready" }]);
});

test("an upload needs its own signed address", async () => {
  const { url } = await server.get("/templates/base/files/abc");
  const put = async (address: string) => (await fetch(address, { method: "PUT", body: "x" })).status;
  expect([await put(url.replace("/abc", "/abd")), await put(url.replace("=default", "=other"))]).toEqual([401, 401]);
  expect([await put(url), (await server.get("/templates/base/files/abc")).present]).toEqual([204, true]);
});

test("varve build makes a template of a Dockerfile with stages and many steps", async () => {
  const context = join(directory, "app");
  await writeFile(join(context, ".dockerignore"), "deep/large.bin\n");
  await output("tar", ["-czf", join(context, "bundle.tgz"), "--owner=7", "-C", context, "a.txt"]);
  const steps = Array.from({ length: 30 }, (_, index) => `WORKDIR /out/many/${index}`);
  const dockerfile = `ARG IMAGE
FROM \${IMAGE} AS maker
ARG WHO=nobody
WORKDIR /out
RUN busybox rmdir /out
RUN <<EOF
#!/bin/sh
echo "$WHO" > who
busybox ln who again
busybox chown 5:6 who
EOF
${steps.join("\n")}

FROM scratch
COPY --from=maker /out/ /made/
COPY --chown=9 --chmod=750 deep a.txt /files/
ADD bundle.tgz /bundle/
ENV GREETING="hello world"
COPY <<EOF /note
$GREETING
EOF
COPY --from=maker /bin/ /bin/
CMD echo "$GREETING" > started; exec busybox sleep 1000
HEALTHCHECK CMD test -f /started
`;
  const args = ["build", context, "-f", "-", "--name", "staged", "--memory", "256", "--disk-size", "1GiB"];
  const values = ["--build-arg", `IMAGE=${image}`, "--build-arg", "WHO=me"];
  const built = await server.cli([...args, ...values], { input: dockerfile });
  expect(built, built.stderr).toMatchObject({ status: 0 });

  const sandbox = await Sandbox.create(built.stdout.trim());
  const facts = `busybox cat /note /started /made/who; echo "$GREETING$WHO"; busybox ls /made/many | busybox wc -l
    busybox stat -c '%n %u:%g %a %h' /made/again /files/a.txt /bundle/a.txt; echo /files/*`;
  expect((await sh(sandbox, facts)).split("\n")).toEqual([
    ...["hello world", "hello world", "me", "hello world", "30"],
    ...["/made/again 5:6 644 2", "/files/a.txt 9:9 750 1", "/bundle/a.txt 7:0 644 1"],
    "/files/a.txt /files/link /files/same",
  ]);
  await sandbox.kill();
  expect((await server.get("/snapshots/staged")).diskSizeMB).toBe(1024);

  // The first stage comes from the cache, through the merge of its layers.
  const again = await server.cli([...args, ...values, "--target", "maker"], { input: dockerfile });
  expect(again.stderr.match(/^CACHED$/gm)).toHaveLength(33);
  expect((await server.get("/snapshots/staged")).layers.disk).toBe(4);
  expect(await server.varve("exec", await server.varve("start", "-d", "staged"), "busybox", "cat", "/out/who")).toBe(
    "me",
  );
}, 240_000);
