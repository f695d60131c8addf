// The server's side of launcher/launch.c.
import { spawn } from "node:child_process";
import { existsSync } from "node:fs";
import { join } from "node:path";
import type { Duplex } from "node:stream";
import { ProcessHandle } from "@varve/native";
import { messageOf } from "@varve/native/portable";
import { RuntimeError } from "../errors.ts";

const LAUNCHER = join(import.meta.dirname, "../../build/varve-launch");

/** An argument of the program that becomes the jail's user ID. */
export const UID_PLACEHOLDER = "@uid@";

/** Paths start at the VM's directory, and after `root` in the jail. What is made there gets its parent directories. */
export type Step =
  /** Each leaves the program a descriptor: a file to read, a named pipe, a listening socket, a tap (made its own). */
  | readonly ["open" | "pipe" | "listen" | "tap", name: string, fd: number]
  /** Goes on as the first process of a new PID namespace, which also gives the jail its user ID. */
  | readonly ["fork", unifiedCgroup: string]
  | readonly ["write", path: string, text: string]
  /** Joins a network namespace. */
  | readonly ["network", path: string]
  /** Makes a mount namespace, and in it a tmpfs to build the jail in. */
  | readonly ["root", path: string, options: string]
  /** Binds read-only, binds for writing, makes the jail's own node of a device, and makes its own copy of a file. */
  | readonly ["show" | "lend" | "device" | "copy", source: string, path: string]
  /** An empty file of the jail's own. */
  | readonly ["create", path: string]
  /** Makes the tmpfs the root, and becomes the jail's user. */
  | readonly ["enter"]
  /** Turns huge pages off, with which one written byte would cost, and be captured as, 2 MiB. */
  | readonly ["small-pages"]
  /** Installs launcher/filter.c. */
  | readonly ["filter"];

export interface Launch extends Disposable {
  readonly process: ProcessHandle;
  /** Lets the program run once the steps are taken. Disposal without this ends the process. */
  proceed(): void;
}

export function checkLauncher(): void {
  if (!existsSync(LAUNCHER)) throw new RuntimeError("HOST_UNFIT", `${LAUNCHER} is not built. Run 'varve setup'.`);
}

/** Resolves when the steps before `fork` are taken. */
export async function launch(directory: string, steps: readonly Step[], command: readonly string[]): Promise<Launch> {
  const child = spawn(LAUNCHER, [...steps.flat().map(String), "--", ...command], {
    cwd: directory,
    detached: true,
    env: {},
    stdio: ["ignore", "ignore", "ignore", "pipe"],
  });
  child.unref();
  const control = child.stdio?.[3] as Duplex | undefined;
  const line = await new Promise<string>((resolve) => {
    child.once("error", (error) => resolve(messageOf(error)));
    control?.on("error", () => {}).once("data", (bytes: Buffer) => resolve(bytes.toString().trim()));
    control?.once("end", () => resolve("its launcher was killed"));
  });
  // It waits for an answer, so the number is still its own.
  const process = /^\d+$/.test(line) ? ProcessHandle.open(Number(line)) : undefined;
  if (process) return { process, proceed: () => control?.write("\n"), [Symbol.dispose]: () => void control?.end() };
  control?.destroy();
  const mend = /not permitted/.test(line) ? " In a container, Varve needs --privileged." : "";
  throw new RuntimeError("VM_FAILED", `The VM did not start: ${line}.${mend}`);
}
