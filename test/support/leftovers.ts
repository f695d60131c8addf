import { readdirSync, readFileSync, readlinkSync } from "node:fs";

export interface FoundProcess {
  readonly pid: number;
  readonly command: string;
}

/** The processes that name `directory` in their arguments, or work in it. */
export function processesOf(directory: string): FoundProcess[] {
  return readdirSync("/proc")
    .map(Number)
    .filter(Number.isInteger)
    .flatMap((pid) => {
      try {
        const command = readFileSync(`/proc/${pid}/cmdline`, "utf8").replaceAll("\0", " ");
        return command.includes(directory) || readlinkSync(`/proc/${pid}/cwd`).startsWith(directory)
          ? [{ pid, command }]
          : [];
      } catch {
        return [];
      }
    });
}

export function vmsOf(directory: string): FoundProcess[] {
  return processesOf(directory).filter(({ command }) => /^\S*qemu-system/.test(command));
}

export function mountsUnder(directory: string): string[] {
  const points = readFileSync("/proc/self/mountinfo", "utf8")
    .split("\n")
    .map((line) => line.split(" ")[4] ?? "");
  return points.map((point) => point.replaceAll("\\040", " ")).filter((point) => point.startsWith(`${directory}/`));
}
