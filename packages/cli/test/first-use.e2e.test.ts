// A new user with a server that speaks TLS: no variable is set, and all starts from `varve auth`.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { text } from "node:stream/consumers";
import { writeOciLayout } from "@varve/oci-lazy";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { selfSigned } from "../../../test/support/certificate.ts";
import { eventually } from "../../../test/support/guests.ts";
import { busybox } from "../../../test/support/layers.ts";
import { type Outcome, output, run, VARVE } from "../../../test/support/run.ts";
import { TestServer } from "../../../test/support/server.ts";
import { Terminal } from "../../../test/support/terminal.ts";
import { Client } from "../src/client.ts";

const cleanup = new AsyncDisposableStack();
let server: TestServer;
let home: string;
let url: string;
let env: Record<string, string | undefined>;
let id: string;

const varve = (...args: string[]): Promise<string> => output(VARVE, args, { env, cwd: home });
const attempt = (args: string[], input?: string): Promise<Outcome> => run(VARVE, args, { env, input, cwd: home });
const client = (): Client => new Client({ url: new URL(url), key: server.apiKey, caFile: join(home, "tls.pem") });
const refusal = (words: RegExp): Outcome => ({ status: 1, stdout: "", stderr: expect.stringMatching(words) });

beforeAll(async () => {
  home = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-home-"))).path;
  const { certFile, keyFile } = await selfSigned(home);
  await writeOciLayout(join(home, "tiny"), { layers: [busybox()], config: { env: ["PATH=/bin"] } });
  const args = ["--tls-cert", certFile, "--tls-key", keyFile];
  server = cleanup.use(await TestServer.start({ args }));
  url = `https://127.0.0.1:${server.port}`;
  const path = `${dirname(VARVE)}:${process.env.PATH}`;
  env = { HOME: home, PATH: path, XDG_CONFIG_HOME: undefined, VARVE_URL: undefined, VARVE_API_KEY: undefined };
  expect((await attempt(["auth", "--ca-file", "tls.pem"], `${url}\n${server.apiKey}\n`)).stdout).toContain("Saved");
  id = await varve("start", "--timeout", "1h");
});
afterAll(() => cleanup.disposeAsync());

test("auth says what is wrong, and then leaves the saved key alone", async () => {
  const auth = (address: string, key: string, ...args: string[]) => attempt(["auth", "--url", address, ...args], key);
  expect(await auth(url, server.apiKey)).toEqual(refusal(/SELF_SIGNED.*--ca-file/));
  expect(await auth(server.url, server.apiKey)).toEqual(refusal(/use https:/));
  expect(await auth(url, "e2b_00", "--ca-file", "tls.pem")).toEqual(refusal(/does not know this key/));
  expect(await varve("auth", "status")).toBe(`${url} accepts the key.`);
});

test("auth asks on a terminal, and does not show the key", async () => {
  await using terminal = await Terminal.open(env);
  await terminal.type(`varve auth --ca-file ~/tls.pem`);
  await terminal.sees(/Server \[.*\]:/);
  await terminal.type(url);
  await terminal.sees(/API key/);
  await terminal.type(server.apiKey);
  expect((await terminal.sees(/.*Saved the key/s))[0]).not.toContain(server.apiKey.slice(4, 12));
});

test.for([
  ["bash --norc", "source <(varve completion bash)"],
  ["zsh -f", "autoload compinit; compinit -uD; source <(varve completion zsh)"],
  ["fish --no-config", "varve completion fish | source"],
])("%s completes commands, flags and live IDs", async ([shell, setUp], { skip }) => {
  const isMissing = (await run("which", [shell.split(" ")[0]])).status !== 0;
  skip(isMissing && process.env.CI !== "true", "The shell is missing. 'npm test' installs it.");
  await using terminal = await Terminal.open(env, shell);
  await terminal.type(`${setUp}; echo set''up`);
  await terminal.sees(/setup/);
  await terminal.press("varve exe", "Tab", "--us", "Tab", `root ${id.slice(0, 2)}`, "Tab");
  await terminal.sees(new RegExp(`varve exec --user root ${id}`));
});

test("logs show commands without their arguments, and follow a sandbox to its end", async () => {
  const [child] = (await varve("fork", id.slice(0, 4))).split("\n");
  const following = spawn(VARVE, ["logs", "-f", "-o", "table", child], { env: { ...process.env, ...env } });
  onTestFinished(() => void following.kill("SIGKILL"));
  const [said, exited] = [text(following.stderr), once(following, "exit")];
  let lines = "";
  following.stdout.on("data", (data) => {
    lines += data;
  });
  expect((await attempt(["exec", child, "sh", "-c", "exit 5", "hunter2"])).status).toBe(5);
  await eventually(() => expect(lines).toMatch(/INFO +A command ended with exit status 5 .*program=sh/));
  const entries = await varve("logs", child);
  expect(JSON.parse(entries).at(-1)).toMatchObject({ level: "info", fields: { program: "sh" } });
  expect(entries).not.toContain("hunter2");
  await varve("rm", child);
  expect([await said, (await exited)[0]]).toEqual(["The sandbox has ended.\n", 0]);
});

test("a snapshot is named by the start of its ID, and a second pause is no error", async () => {
  const snapshot = await varve("snap", "create", id);
  expect(JSON.parse(await varve("snap", "list", "--sandbox-id", id.slice(0, 4)))).toMatchObject([
    { snapshotID: snapshot },
  ]);
  const network = "--no-internet --deny-out 192.0.2.0/24 --private --https-port 443,8443 --mask-request-host a.test";
  const started = JSON.parse(await varve("start", snapshot.slice(0, 6), "--json", ...network.split(" ")));
  expect(started.trafficAccessToken).toEqual(expect.any(String));
  const copy = started.sandboxID;
  expect(await client().call("GET", `/sandboxes/${copy}`)).toMatchObject({
    allowInternetAccess: false,
    network: { denyOut: ["192.0.2.0/24"], httpsPorts: [443, 8443], maskRequestHost: "a.test" },
  });
  await varve("pause", copy, copy);
  expect(await varve("__complete", "--", "resume", "")).toBe(copy);
  await varve("delete", copy);
  await varve("snap", "rm", snapshot.slice(0, 6));
  expect(await varve("snap", "ls")).toBe("[]");
});

test("a cold start takes AgentENV's flags, a drive, a volume and a network policy", async () => {
  expect(await attempt(["start", "--mem", "256"])).toEqual(refusal(/need --cold/));
  await varve("volume", "create", "notes");
  const flags =
    "--secure --cpu-count 1 --mem 200 --drive oci:tiny:/tools -v notes:/notes:ro --allow-out a.test,192.0.2.1";
  const cold = await varve("start", "--cold", "-d", "oci:tiny", ...flags.split(" "));
  expect(await varve("exec", cold, "busybox", "cat", "/proc/mounts")).toMatch(
    /(?=.* \/tools ext4 ro)(?=.* \/notes ext4 ro)/s,
  );
  expect(await client().call("GET", `/sandboxes/${cold}`)).toMatchObject({
    memoryMB: 200,
    network: { allowOut: ["a.test", "192.0.2.1"], denyOut: ["0.0.0.0/0"] },
  });
  await varve("rm", cold);
});

test("a pull starts a command and waits for its port, and can be left and watched", async () => {
  const start = "busybox ln -s busybox /bin/grep; busybox httpd -f -p 8080";
  await varve("pull", "oci:tiny", "--memory-mb", "200", "--start-cmd", start, "--probe", "8080", "-d");
  await varve("template", "watch", "tiny");
  const served = await varve("start", "tiny");
  expect(await varve("exec", served, "busybox", "netstat", "-ltn")).toContain(":8080");
  await varve("rm", served);
});

test("a pull stops waiting at its timeout, and the build goes on", async () => {
  const flags = "--name slow --mem 200 --ready-cmd false --timeout 0";
  expect(await attempt(["pull", "oci:tiny", ...flags.split(" ")])).toEqual(refusal(/not ready yet.*template watch/));
  await varve("template", "rm", "slow");
});

test("VARVE_TEAM acts as another team, and logging out forgets the key", async () => {
  expect(await output(VARVE, ["ls"], { env: { ...env, VARVE_TEAM: "other" } })).toBe("[]");
  await varve("auth", "logout");
  const withoutServerKey = { ...env, VARVE_DATA_DIR: home };
  expect(await run(VARVE, ["auth", "status"], { env: withoutServerKey })).toEqual(refusal(/There is no key/));
});
