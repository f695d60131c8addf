import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readFileSync, renameSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, extname, isAbsolute, join, resolve } from "node:path";
import { parseEnv } from "node:util";
import type { Command } from "commander";
import { stringify } from "smol-toml";
import { exportToLibraries } from "../config/libraries.ts";
import { resolveSettings } from "../config/resolve.ts";
import { DEFAULT_FILE, type Schema } from "../config/schema.ts";
import { CliError } from "../errors.ts";
import type { ServeFlags } from "../serve.ts";
import { ENVIRONMENT_FILE, MARK, SANDBOXES_UNIT, SERVER_UNIT, unitsFor, VMS_UNIT } from "./units.ts";

const UNITS = "/etc/systemd/system";
const BOOT_LINK = join(UNITS, "multi-user.target.wants", SERVER_UNIT);
/** After a library's upgrade, Ubuntu's needrestart would restart the unit, and so pause every sandbox. */
const NEEDRESTART_FILE = "/etc/needrestart/conf.d/varve.conf";
const OWN_FILES = [...[VMS_UNIT, SERVER_UNIT, SANDBOXES_UNIT].map((name) => join(UNITS, name)), NEEDRESTART_FILE];

export interface InstallFlags {
  /** With one, only files are written. */
  readonly root?: string;
  readonly dataDir?: string;
  readonly start?: boolean;
  readonly force?: boolean;
}

function systemctl(...args: string[]): void {
  if (spawnSync("systemctl", args, { stdio: "inherit" }).status === 0) return;
  throw new CliError(`'systemctl ${args.join(" ")}' failed. See 'journalctl -u varve -u varve-vms'.`);
}

/** Gives where a path of the host lies. */
function openRoot(root: string | undefined): (path: string) => string {
  if (root === undefined && !existsSync("/run/systemd/system")) {
    throw new CliError("This host does not run systemd. Run 'varve serve' under its own supervisor.");
  }
  if (root === undefined && process.getuid?.() !== 0) throw new CliError("This needs root. Run it with sudo.");
  const at = (path: string): string => join(root ?? "/", path);
  const foreign = OWN_FILES.map(at).find((path) => existsSync(path) && !readFileSync(path, "utf8").startsWith(MARK));
  if (foreign) throw new CliError(`'varve install' did not write ${foreign}. Move it away first.`);
  return at;
}

function write(path: string, text: string, mode = 0o644): void {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(`${path}.new`, text, { mode, flush: true });
  renameSync(`${path}.new`, path);
  console.log(`Wrote ${path}`);
}

/** Writes the two files that belong to the operator, unless they exist. Disposing of the result removes those again. */
function writeStarters(at: (path: string) => string, dataDirectory: string | undefined): DisposableStack {
  const directories = { "data-dir": dataDirectory, "cache-dir": process.env.VARVE_CACHE_DIR };
  const given = Object.entries(directories).flatMap(([key, path]) => (path ? [[key, resolve(path)]] : []));
  const settings = `# Varve's settings: each flag of 'varve serve --help' is a key here.
# Check a change with 'varve serve --show-config', and apply it with 'systemctl restart varve'.

[serve]
${stringify(Object.fromEntries(given)).trim()}
# host = "0.0.0.0"
# domain = "sandboxes.example.com"
# repository = "s3://BUCKET/PREFIX"
`;
  const secrets =
    "# Secrets for Varve's units, as NAME=VALUE: VARVE_API_KEY, VARVE_CLUSTER_TOKEN, AWS_ACCESS_KEY_ID and so on.\n";
  using written = new DisposableStack();
  const begin = (path: string, text: string, mode?: number): void => {
    if (existsSync(path)) return;
    write(path, text, mode);
    written.defer(() => {
      rmSync(path);
      console.log(`Removed ${path} again`);
    });
  };
  begin(at(DEFAULT_FILE), settings);
  begin(at(ENVIRONMENT_FILE), secrets, 0o600);
  return written.move();
}

/** systemd passes over a line that a shell would take, such as one with `export`, and the secret would go unused. */
function readVariables(path: string): NodeJS.Dict<string> {
  const text = readFileSync(path, "utf8");
  const odd = text.split("\n").findIndex((line) => /^(\uFEFF\w|\s*export\s|\s*\w+=[^"'#]*\s#)/.test(line));
  if (odd < 0) return parseEnv(text);
  throw new CliError(
    `${path}:${odd + 1}: systemd would misread this. Write NAME=VALUE, with no export, comment or byte order mark.`,
  );
}

function ownCommand(): string[] {
  const extension = extname(import.meta.filename);
  const conditions = extension === ".ts" ? ["--conditions=varve-source"] : [];
  return [process.execPath, ...conditions, join(import.meta.dirname, "..", `main${extension}`)];
}

async function checkHost(flags: ServeFlags): Promise<void> {
  const { examine, isFit, printFindings } = await import("../doctor/doctor.ts");
  const findings = await examine(flags);
  printFindings(findings);
  if (!isFit(findings)) throw new CliError("The server would not run here. Mend what failed, or add --force.");
}

/** Running it again upgrades the units and restarts the server, under its sandboxes. */
export async function install(flags: InstallFlags, serve: Command, schema: Schema): Promise<void> {
  const at = openRoot(flags.root);
  // Left by a failed run, they would hold the next one to its data directory.
  using starters = writeStarters(at, flags.dataDir);
  // The settings as the unit will have them, which is without this shell's variables.
  const env = readVariables(at(ENVIRONMENT_FILE));
  env.VARVE_CONFIG = at(env.VARVE_CONFIG || DEFAULT_FILE);
  for (const { variable } of schema.get("serve")?.values() ?? []) delete process.env[variable];
  exportToLibraries(await resolveSettings(serve, "serve", schema, env));
  const settings = serve.opts<ServeFlags>();
  if (flags.dataDir && resolve(flags.dataDir) !== settings.dataDir) {
    throw new CliError(
      `${env.VARVE_CONFIG} exists, and the data directory is ${settings.dataDir}. Set data-dir there.`,
    );
  }
  if (flags.root === undefined && !flags.force) await checkHost(settings);

  const others = [settings.repository, process.env.VARVE_CACHE_DIR, import.meta.dirname];
  const otherDirectories = others.flatMap((path) => (path && isAbsolute(path) ? path : []));
  const units = unitsFor({ command: ownCommand(), dataDirectory: resolve("/", settings.dataDir), otherDirectories });
  starters.move();
  for (const [name, text] of Object.entries(units)) write(at(join(UNITS, name)), text);
  write(at(NEEDRESTART_FILE), `${MARK}\n$nrconf{override_rc}{qr(^varve-vms)} = 0;\n`);
  mkdirSync(dirname(at(BOOT_LINK)), { recursive: true });
  rmSync(at(BOOT_LINK), { force: true });
  symlinkSync(join(UNITS, SERVER_UNIT), at(BOOT_LINK));
  if (flags.root !== undefined) return;

  systemctl("daemon-reload");
  if (!flags.start) return console.log("Installed. 'systemctl start varve' starts the server.");
  console.log(
    "Starting the server. A first start builds the base template; 'journalctl -fu varve' shows how far it is.",
  );
  systemctl("restart", SERVER_UNIT);
  console.log(
    "Varve is ready, and starts with the host. 'journalctl -u varve | grep export' has the clients' variables.",
  );
}

function stopUnits(force = false): void {
  console.log("Pausing the sandboxes.");
  systemctl("stop", SANDBOXES_UNIT);
  if (!force && spawnSync("systemctl", ["--quiet", "is-failed", SANDBOXES_UNIT]).status === 0) {
    throw new CliError(
      "Not every sandbox is paused and published: see 'journalctl -u varve-sandboxes'. Run 'systemctl start varve' and try again, or add --force to end them.",
    );
  }
  systemctl("stop", SERVER_UNIT, VMS_UNIT);
}

export function uninstall({ root, force }: InstallFlags): void {
  const at = openRoot(root);
  const written = OWN_FILES.map(at).filter((path) => existsSync(path));
  if (written.length === 0) {
    console.log("Varve's units are not installed.");
    return;
  }
  if (root === undefined) stopUnits(force);
  for (const path of [at(BOOT_LINK), ...written]) rmSync(path, { force: true });
  if (root === undefined) systemctl("daemon-reload");
  console.log(`Removed the units. The data directory, the cache and ${dirname(at(DEFAULT_FILE))} are kept.`);
}
