import { readdirSync, readFileSync, readlinkSync } from "node:fs";

export interface FoundProcess {
  readonly pid: number;
  readonly command: string;
}

/** The processes that name `directory` in their arguments, work in it, or log to it, as a jailed VMM does. */
export function processesOf(directory: string): FoundProcess[] {
  return readdirSync("/proc")
    .map(Number)
    .filter(Number.isInteger)
    .flatMap((pid) => {
      try {
        const command = readFileSync(`/proc/${pid}/cmdline`, "utf8").replaceAll("\0", " ");
        const isWithin = (link: string): boolean => readlinkSync(`/proc/${pid}/${link}`).startsWith(directory);
        return command.includes(directory) || isWithin("cwd") || isWithin("fd/2") ? [{ pid, command }] : [];
      } catch {
        return [];
      }
    });
}

export function vmsOf(directory: string): FoundProcess[] {
  return processesOf(directory).filter(({ command }) => /^\S*(qemu-system|firecracker)/.test(command));
}

export function mountsUnder(directory: string): string[] {
  const points = readFileSync("/proc/self/mountinfo", "utf8")
    .split("\n")
    .map((line) => line.split(" ")[4] ?? "");
  return points.map((point) => point.replaceAll("\\040", " ")).filter((point) => point.startsWith(`${directory}/`));
}
