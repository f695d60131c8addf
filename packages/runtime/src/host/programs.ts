import { spawn } from "node:child_process";
import { addAbortListener, once } from "node:events";
import { accessSync, constants } from "node:fs";
import { join } from "node:path";
import { RuntimeError } from "../errors.ts";

const OUTPUT_CHARACTERS_KEPT = 4096;

/** The Debian package of each program that the runtime runs. */
export const PACKAGES = {
  "qemu-system-x86_64": "qemu-system-x86",
  mmdebstrap: "mmdebstrap",
  depmod: "kmod",
  "dpkg-deb": "dpkg",
  zstd: "zstd",
  xz: "xz-utils",
  make: "make",
} as const;

export type Program = keyof typeof PACKAGES;

export function findProgram(name: Program): string {
  for (const directory of [...(process.env.PATH ?? "").split(":").filter(Boolean), "/usr/sbin", "/sbin"]) {
    try {
      accessSync(join(directory, name), constants.X_OK);
      return join(directory, name);
    } catch {}
  }
  throw new RuntimeError("HOST_UNFIT", `${name} is not installed. Run 'apt-get install ${PACKAGES[name]}'.`);
}

/** Runs a program to its end, also after an abort, so that it can undo its own work. */
export async function runProgram(
  name: Program,
  args: readonly string[],
  options: { readonly env?: Record<string, string>; readonly signal?: AbortSignal } = {},
): Promise<void> {
  options.signal?.throwIfAborted();
  const child = spawn(findProgram(name), args, {
    env: { ...process.env, PATH: `${process.env.PATH}:/usr/sbin:/sbin`, ...options.env },
    stdio: ["ignore", "pipe", "pipe"],
  });
  let output = "";
  for (const stream of [child.stdout, child.stderr]) {
    stream.setEncoding("utf8").on("data", (text: string) => {
      output = (output + text).slice(-OUTPUT_CHARACTERS_KEPT);
    });
  }
  using _stop = options.signal && addAbortListener(options.signal, () => child.kill());
  const [status] = await once(child, "close");
  options.signal?.throwIfAborted();
  if (status !== 0) throw new RuntimeError("HOST_UNFIT", `${name} failed. Its output ends:\n${output.trim()}`);
}
