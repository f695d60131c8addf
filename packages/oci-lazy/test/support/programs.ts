import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { resolve as resolvePath } from "node:path";

const SEARCH_PATH = `${process.env.PATH}:/usr/sbin:/sbin`;

/** Runs a program and gives its standard output. */
export function run(program: string, args: readonly string[], options: { cwd?: string } = {}): Promise<string> {
  const settings = { ...options, env: { ...process.env, PATH: SEARCH_PATH }, maxBuffer: 2 ** 28 };
  return new Promise((resolve, reject) => {
    execFile(program, args, settings, (error, stdout) =>
      error ? reject(new Error(error.message + stdout)) : resolve(stdout),
    );
  });
}

/** Whether a suite must be skipped for want of programs or of root. It says why, and in CI it fails. */
export function lacks(...needs: string[]): boolean {
  const isThere = (need: string): boolean =>
    need === "root"
      ? process.getuid?.() === 0
      : SEARCH_PATH.split(":").some((path) => existsSync(resolvePath(path, need)));
  const missing = needs.filter((need) => !isThere(need));
  if (missing.length === 0) return false;
  const message = `These tests need ${missing.join(", ")}. Run 'npm test' as root, which installs what is missing.`;
  if (process.env.CI === "true") throw new Error(message);
  console.warn(message);
  return true;
}
