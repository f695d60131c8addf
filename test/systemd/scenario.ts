// Runs in the lab's guest, with a repository that has `base` as its argument.
import assert from "node:assert/strict";
import { cpSync, existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { vmsOf } from "../support/leftovers.ts";
import { boot, replaceEtc } from "./booted.ts";

const DATA = "/scratch/100% data";
const SETTINGS = `data-dir = "${DATA}"\ncache-dir = "${process.env.VARVE_CACHE_DIR}"\nemulate = true\npool-size = 0\n`;
const VARVE = [process.execPath, join(import.meta.dirname, "../../packages/cli/src/main.ts")];
const KEY = "key-from-the-environment-file";
const LIFE = { timeout: 7200 };

async function call(method: string, path: string, body?: object | string, headers = {}): Promise<string> {
  const type = typeof body === "string" ? "application/octet-stream" : "application/json";
  const response = await fetch(`http://127.0.0.1:8000${path}`, {
    method,
    headers: { "x-api-key": KEY, connection: "close", ...(body && { "content-type": type }), ...headers },
    body: typeof body === "object" ? JSON.stringify(body) : body,
  });
  const text = await response.text();
  assert.ok(response.ok, `${method} ${path}: ${text}`);
  return text;
}

replaceEtc();
cpSync(process.argv[2], join(DATA, "repository"), { recursive: true });
mkdirSync("/etc/varve");
writeFileSync("/etc/varve/varve.toml", SETTINGS);
const speedUps = `NODE_OPTIONS="${process.env.NODE_OPTIONS}"\nNODE_COMPILE_CACHE=/scratch/compile-cache`;
writeFileSync("/etc/varve/varve.env", `VARVE_API_KEY=${KEY}\n${speedUps}\n`);
process.env.NODE_COMPILE_CACHE = "/scratch/compile-cache";
delete process.env.VARVE_CONFIG;

let host = await boot("first");
try {
  console.log(await host.run(...VARVE, "install"));
  const { sandboxID, envdAccessToken } = JSON.parse(await call("POST", "/sandboxes", { templateID: "base", ...LIFE }));
  const envd = { "e2b-sandbox-id": sandboxID, "e2b-sandbox-port": "49983", "x-access-token": envdAccessToken ?? "" };
  const file = (method: string, path: string, body?: string): Promise<string> =>
    call(method, `/files?username=root&path=${path}`, body, envd);
  const state = async (): Promise<string> => JSON.parse(await call("GET", `/sandboxes/${sandboxID}`)).state;
  await file("POST", "/dev/shm/note", "in memory");
  const [vm] = vmsOf(DATA);
  const cgroup = readFileSync(`/proc/${vm.pid}/cgroup`, "utf8").trim().slice("0::".length);
  assert.match(cgroup, /^\/first\/system\.slice\/varve-vms\.service\/varve-/);

  const serverPid = (): Promise<string> => host.run("systemctl", "show", "--value", "-p", "MainPID", "varve");
  const before = await serverPid();
  await host.run("systemctl", "daemon-reload");
  await host.run("systemctl", "restart", "varve");
  assert.notEqual(await serverPid(), before);
  assert.deepEqual([await state(), vmsOf(DATA)], ["running", [vm]]);
  assert.match(readFileSync(`/sys/fs/cgroup${cgroup}/memory.max`, "utf8"), /^\d+\n$/);
  assert.equal(await file("GET", "/dev/shm/note"), "in memory");
  assert.match(await file("GET", "/usr/share/doc/jq/copyright"), /jq/);
  console.log("Passed: a restart leaves the sandbox running.");

  writeFileSync("/etc/varve/varve.toml", "half an edit");
  await host.powerOff();
  assert.deepEqual(vmsOf(DATA), []);
  writeFileSync("/etc/varve/varve.toml", SETTINGS);
  host = await boot("second");
  await host.run("systemctl", "start", "multi-user.target");
  assert.equal(await state(), "paused");
  await call("POST", `/sandboxes/${sandboxID}/connect`, LIFE);
  assert.equal(await file("GET", "/dev/shm/note"), "in memory");
  console.log("Passed: a shutdown pauses it, even with a broken configuration file.");

  console.log(await host.run(...VARVE, "uninstall"));
  assert.match(await host.run("journalctl", "-u", "varve-sandboxes"), /Sandboxes paused: 1\./);
  assert.deepEqual(vmsOf(DATA), []);
  assert.ok(existsSync(join(DATA, "records.sqlite")) && !existsSync("/etc/systemd/system/varve.service"));
  console.log("Passed: uninstalling pauses it, and keeps the data.");
} catch (error) {
  console.log(await host.run("journalctl", "--no-pager", "--lines", "80").catch(String));
  throw error;
}
process.exit(0);
