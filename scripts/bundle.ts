// Makes dist/, which is what an installation from a git URL gets. npm takes only the root package from a repository, so
// that holds all of ours, and their dependencies as the lock file has them.
import { execFileSync } from "node:child_process";
import { cpSync, existsSync, readFileSync, rmSync } from "node:fs";
import { basename, join, resolve } from "node:path";

const root = resolve(import.meta.dirname, "..");
/** The lock file lists nested packages by themselves. Types and source maps are half of all files, and nothing runs them. */
const LEFT_OUT = /^(node_modules|__pycache__)$|\.(d\.[cm]?ts|[cm]?[jt]s\.map)$/;
const readJson = (path: string) => JSON.parse(readFileSync(join(root, path), "utf8"));

function copy(path: string): void {
  const target = join(root, "dist", path.replace(/^packages\//, "node_modules/@varve/"));
  const filter = (source: string): boolean => !LEFT_OUT.test(basename(source));
  // An optional package may be for another platform.
  if (existsSync(join(root, path))) cpSync(join(root, path), target, { recursive: true, filter });
}

function bundle(): void {
  rmSync(join(root, "dist"), { recursive: true, force: true });
  const locked: Record<string, { dev?: boolean; link?: boolean }> = readJson("package-lock.json").packages;
  for (const [path, { dev, link }] of Object.entries(locked)) {
    if (path === "" || dev || link) continue;
    if (path.includes("node_modules/")) copy(path);
    else {
      execFileSync(process.execPath, [join(root, "scripts/compile-package.ts"), "--no-types"], {
        cwd: join(root, path),
      });
      for (const name of ["package.json", ...readJson(`${path}/package.json`).files]) copy(`${path}/${name}`);
    }
  }
}

// npm also runs this when it installs a checkout's own dependencies.
if (process.env.npm_command === "pack" || resolve(process.env.INIT_CWD ?? root) !== root) bundle();
