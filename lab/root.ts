import {
  existsSync,
  globSync,
  lstatSync,
  mkdirSync,
  readFileSync,
  readlinkSync,
  realpathSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { stripTypeScriptTypes } from "node:module";
import { dirname, join, resolve } from "node:path";

export const CHECKOUT = resolve(import.meta.dirname, "..");
export const CACHE = resolve(process.env.VARVE_CACHE_DIR ?? join(CHECKOUT, ".varve"));

/** The host's programs. Its /dev is never among what the guest sees. */
const SYSTEM_DIRECTORIES = ["/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64"];
const EMPTY_DIRECTORIES = [
  "dev",
  "proc",
  "sys",
  "run",
  "tmp",
  "var/tmp",
  "root",
  "scratch",
  "lab/bin",
  "lab/lib/modules",
];
const SOURCES = ["packages/*/{src,test}/**/*.ts", "{bench,lab,test}/**/*.ts"];

const quote = (word: string): string => `'${word.replaceAll("'", `'\\''`)}'`;

function stripSources(root: string): void {
  for (const file of globSync(SOURCES, { cwd: CHECKOUT })) {
    const target = join(root, "lab/stripped", CHECKOUT, file);
    mkdirSync(dirname(target), { recursive: true });
    try {
      writeFileSync(target, stripTypeScriptTypes(readFileSync(join(CHECKOUT, file), "utf8")));
    } catch {
      // If anything loads this file, Node says what is wrong with it.
    }
  }
}

function commandScript(command: readonly string[], node: string): string {
  const passed = Object.entries(process.env).filter(([name]) => name === "CI" || /^VARVE_\w+$/.test(name));
  const environment = {
    ...Object.fromEntries(passed),
    PATH: `/lab/bin:${dirname(node)}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin`,
    HOME: "/root",
    TMPDIR: "/scratch",
    NODE_OPTIONS: "--conditions=varve-source --import=/lab/stripped.mjs",
    NODE_COMPILE_CACHE: "/run/compile-cache",
    VARVE_CACHE_DIR: CACHE,
    VARVE_LAB: "emulated",
  };
  const exports = Object.entries(environment).map(([name, value]) => `export ${name}=${quote(value ?? "")}\n`);
  return `${exports.join("")}cd ${quote(CHECKOUT)}\nexec ${command.map(quote).join(" ")}\n`;
}

/** Lays out the guest's root in an empty directory, and gives the host's directories that belong in it. */
export function buildRoot(root: string, command: readonly string[]): string[] {
  const node = realpathSync(process.execPath);
  const release = readFileSync(join(CACHE, "kernel/release"), "utf8").trim();
  for (const directory of EMPTY_DIRECTORIES) mkdirSync(join(root, directory), { recursive: true });
  symlinkSync(join(CACHE, "kernel/modules"), join(root, "lab/lib/modules", release));
  writeFileSync(join(root, "lab/bin/modprobe"), '#!/bin/sh\nexec /sbin/modprobe -d /lab "$@"\n', { mode: 0o755 });
  writeFileSync(join(root, "lab/init"), readFileSync(join(import.meta.dirname, "init.sh")), { mode: 0o755 });
  writeFileSync(join(root, "lab/stripped.mjs"), readFileSync(join(import.meta.dirname, "stripped.js")));
  writeFileSync(join(root, "lab/command"), commandScript(command, node));
  stripSources(root);

  const system = SYSTEM_DIRECTORIES.filter((path) => existsSync(path));
  const links = system.filter((path) => lstatSync(path).isSymbolicLink());
  for (const path of links) symlinkSync(readlinkSync(path), join(root, path));
  const firecracker = process.env.VARVE_FIRECRACKER ? [dirname(resolve(process.env.VARVE_FIRECRACKER))] : [];
  const wanted = [
    ...system.filter((path) => !links.includes(path)),
    CHECKOUT,
    CACHE,
    dirname(dirname(node)),
    ...firecracker,
  ];
  if (wanted.includes("/")) throw Object.assign(new Error("The lab cannot share the whole of /."), { code: "LAB" });
  return [...new Set(wanted)].filter((path) => !wanted.some((other) => path.startsWith(`${other}/`)));
}
