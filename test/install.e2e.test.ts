// The packages, installed as a user would. npm fetches their dependencies by its own settings.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { chmodSync, globSync, mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";
import { Sandbox } from "e2b";
import { afterAll, beforeAll, expect, test } from "vitest";
import { mountsUnder, processesOf } from "./support/leftovers.ts";
import { output, run } from "./support/run.ts";
import { seedRepository } from "./support/server.ts";

const CHECKOUT = join(import.meta.dirname, "..");
const INSTALL = ["install", "--prefer-offline", "--no-audit", "--no-fund"];
const API_KEY = `e2b_${"5".repeat(40)}`;
const INSTALL_MS = 900_000;

const scratch = mkdtempSync(join(tmpdir(), "varve-install-"));
const at = (...path: string[]): string => join(scratch, ...path);
/** Without what the checkout's scripts and npm have set. */
const outside = Object.fromEntries(
  Object.keys(process.env)
    .filter((name) =>
      /^(NODE_OPTIONS|NODE_COMPILE_CACHE|INIT_CWD|npm_(?!config_(registry|cache|userconfig)))/.test(name),
    )
    .map((name) => [name, undefined]),
);
const withoutCompiler = { ...outside, PATH: at("bin") };
const fromTarballs = at("tarballs-prefix/node_modules/.bin/varve");
const fromGit = at("git-prefix/node_modules/.bin/varve");

async function installTarballsWithoutCompiler(): Promise<void> {
  for (const name of ["bin", "tarballs"]) mkdirSync(at(name));
  for (const name of ["node", "npm", "sh", "uname"]) {
    symlinkSync(await output("sh", ["-c", `command -v ${name}`]), at("bin", name));
  }
  // Packing rewrites dist/, which another test may be packing.
  const pack = ["npm", "pack", "--workspaces", "--pack-destination", at("tarballs")];
  await output("flock", [join(CHECKOUT, "packages/native/package.json"), ...pack], { cwd: CHECKOUT, env: outside });
  const tarballs = globSync(at("tarballs/*.tgz"));
  await output("npm", [...INSTALL, "--prefix", at("tarballs-prefix"), ...tarballs], {
    cwd: scratch,
    env: withoutCompiler,
  });
}

/** npm installs a repository's development tools before it packs it. Only the compiler takes part in that. */
function manifestWithOnlyTheCompiler(): string {
  const manifest = JSON.parse(readFileSync(join(CHECKOUT, "package.json"), "utf8"));
  return JSON.stringify({ ...manifest, devDependencies: { typescript: manifest.devDependencies.typescript } });
}

/** The repository has the files as they are now, committed or not. */
async function installFromGit(): Promise<void> {
  const env = { GIT_DIR: at("varve.git"), GIT_WORK_TREE: CHECKOUT };
  const git = (args: string[], input?: string): Promise<string> => output("git", args, { cwd: CHECKOUT, env, input });
  await output("git", ["init", "--quiet", "--bare", at("varve.git")]);
  await git(["add", "--all"]);
  const manifest = await git(["hash-object", "-w", "--stdin"], manifestWithOnlyTheCompiler());
  await git(["update-index", "--cacheinfo", `100644,${manifest},package.json`]);
  await git(["-c", "user.name=test", "-c", "user.email=test@varve.test", "commit", "--no-gpg-sign", "-m", "Test"]);
  await output("npm", [...INSTALL, "--prefix", at("git-prefix"), `git+file://${at("varve.git")}`], {
    cwd: scratch,
    env: outside,
  });
}

beforeAll(async () => {
  chmodSync(scratch, 0o755);
  const outcomes = await Promise.allSettled([installTarballsWithoutCompiler(), installFromGit()]);
  for (const outcome of outcomes) if (outcome.status === "rejected") throw outcome.reason;
}, INSTALL_MS);
afterAll(() => rmSync(scratch, { recursive: true, force: true }));

/** Its settings come from a file, which `varve stop` reads too. */
async function serve(varve: string, name: string): Promise<{ url: string } & AsyncDisposable> {
  await seedRepository(at(name, "repository"));
  writeFileSync(at(`${name}.toml`), `\uFEFFdata-dir = "${name}"\r\nport = 0\r\npool-size = 0\r\nnetwork = "none"\r\n`);
  const env = { ...outside, VARVE_CONFIG: at(`${name}.toml`), VARVE_API_KEY: API_KEY };
  const server = spawn(varve, ["serve"], { cwd: "/", env: { ...process.env, ...env } });
  const [log, exited] = [text(server.stderr), once(server, "exit")];
  for await (const line of createInterface({ input: server.stdout })) {
    const url = /^export VARVE_URL=(.*)/.exec(line)?.[1];
    if (!url) continue;
    const stop = async (): Promise<void> => {
      await output(varve, ["stop"], { cwd: "/", env });
      await exited;
      expect([...processesOf(at(name)), ...mountsUnder(at(name))]).toEqual([]);
    };
    return { url, [Symbol.asyncDispose]: stop };
  }
  throw new Error(`The server did not start:\n${await log}`);
}

async function runMainJob(url: string): Promise<void> {
  const sandbox = await Sandbox.create({ apiKey: API_KEY, apiUrl: url, sandboxUrl: url, domain: "localhost" });
  await sandbox.files.write("answer.sh", "echo $((6 * 7))");
  expect((await sandbox.commands.run("sh answer.sh")).stdout).toBe("42\n");
  await sandbox.kill();
}

test("the tarballs hold compiled code and C sources, and suit any platform", () => {
  const files = globSync("**/*.*", { cwd: at("tarballs-prefix/node_modules/@varve"), exclude: ["**/node_modules"] });
  expect(files).toEqual(expect.arrayContaining(["cli/dist/main.js", "runtime/dist/index.d.ts"]));
  expect(files.filter((path) => /(?<!\.d)\.ts$|\.(node|o|pyc|map)$|\/test\//.test(path))).toEqual([]);
  const manifests = files.filter((path) => /^[^/]+\/package\.json$/.test(path));
  expect(manifests).toHaveLength(globSync(join(CHECKOUT, "packages/*")).length);
  for (const path of manifests) {
    const { os, cpu } = JSON.parse(readFileSync(at("tarballs-prefix/node_modules/@varve", path), "utf8"));
    expect({ path, os, cpu }).toEqual({ path });
  }
});

test("with no compiler, the server and the doctor name the mend", async () => {
  const mend = /apt-get install gcc make .* 'varve setup'/;
  const served = await run(fromTarballs, ["serve", "--network", "none", "--data-dir", at("unused")], {
    env: withoutCompiler,
  });
  expect(served).toMatchObject({ status: 1, stderr: expect.stringMatching(mend) });
  const { status, stdout } = await run(fromTarballs, ["doctor", "--json"], { env: withoutCompiler });
  expect([status, JSON.parse(stdout).checks.addons]).toMatchObject([1, { mend: expect.stringMatching(mend) }]);
});

test("from a git URL it serves the SDK, and clients that have no addon and no root", {
  timeout: INSTALL_MS,
}, async () => {
  await using server = await serve(fromGit, "git-data");
  await runMainJob(server.url);

  mkdirSync(at("home/app"), { recursive: true });
  chmodSync(at("home"), 0o777);
  writeFileSync(at("home/app/Dockerfile"), "FROM base\nCOPY missing.txt /\n");
  writeFileSync(at("home/app/note.txt"), "there and back");
  // The capability only lets it reach a Node that lies in root's home.
  const nobody = ["--reuid=65534", "--regid=65534", "--clear-groups"];
  const reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"];
  const options = {
    cwd: at("home"),
    env: { ...outside, HOME: at("home"), VARVE_URL: server.url, VARVE_API_KEY: API_KEY },
  };
  const client = [...nobody, ...reading, "env", `PATH=${at("bin")}`, fromTarballs];
  const varve = (...args: string[]): Promise<string> => output("setpriv", [...client, ...args], options);
  const id = await varve("start");
  await varve("upload", id, "app");
  expect(await varve("exec", id, "cat", "app/note.txt")).toBe("there and back");
  await varve("download", id, "app/note.txt", "copy.txt");
  expect(readFileSync(at("home/copy.txt"), "utf8")).toBe("there and back");
  await varve("rm", id);
  // It gets as far as reading the build's context.
  expect((await run("setpriv", [...client, "build", "app", "--name", "app"], options)).stderr).toContain("missing.txt");
});

test("from the tarballs, after 'varve setup', it serves the SDK", { timeout: INSTALL_MS }, async () => {
  await output(fromTarballs, ["setup"], { cwd: "/", env: outside });
  await using server = await serve(fromTarballs, "tarball-data");
  await runMainJob(server.url);
});
