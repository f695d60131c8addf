// The parts in C. A package's installation tries to compile them, and succeeds without, since clients need none.
import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { basename, dirname, join } from "node:path";
import { fileURLToPath } from "node:url";
import { messageOf } from "@varve/native/portable";
import { RuntimeError } from "../errors.ts";
import { runProgram } from "./programs.ts";

const BUILD_PACKAGES = "gcc make libc6-dev liburing-dev libzstd-dev liblz4-dev libext2fs-dev";

const RUNTIME = join(import.meta.dirname, "../..");
const ADDONS = { "@varve/native": "varve.node", "@varve/oci-lazy": "ext4.node" };
const PROGRAMS = { "varve-agent": "agent", "varve-launch": "launcher", "varve-modprobe": "apps/modprobe" };

const directoryOf = (name: string): string => fileURLToPath(new URL("..", import.meta.resolve(name)));

/** Does nothing for what is up to date. */
export async function compile(): Promise<void> {
  const directories = [
    ...Object.keys(ADDONS).map(directoryOf),
    ...Object.values(PROGRAMS).map((source) => join(RUNTIME, source)),
  ];
  // The makefiles ask Node where its headers are.
  const env = { PATH: `${dirname(process.execPath)}:${process.env.PATH}` };
  const outcomes = await Promise.allSettled(
    directories.map((directory) => runProgram("make", ["--silent", "-C", directory], { env })),
  );
  const cause = outcomes.find((outcome) => outcome.status === "rejected")?.reason;
  if (!cause) return;
  const mend = `Compiling needs the right to write to ${RUNTIME}, and 'apt-get install ${BUILD_PACKAGES}'.`;
  throw new RuntimeError("HOST_UNFIT", `${messageOf(cause)}\n${mend}`, { cause });
}

/** Throws unless the programs are there and the addons load. */
export function checkCompiled(): void {
  const addons = Object.entries(ADDONS).map(([name, file]) => join(directoryOf(name), "build", file));
  const programs = Object.keys(PROGRAMS).map((name) => join(RUNTIME, "build", name));
  try {
    const missing = [...addons, ...programs].find((path) => !existsSync(path));
    if (missing) throw new Error(`${basename(missing)} is not compiled`);
    for (const path of addons) createRequire(import.meta.url)(path);
  } catch (cause) {
    const mend = `Run 'apt-get install ${BUILD_PACKAGES}', and then 'varve setup'.`;
    throw new RuntimeError("HOST_UNFIT", `${messageOf(cause).split("\n")[0]}. ${mend}`, { cause });
  }
}
