import { readFileSync } from "node:fs";

const PAGE_BYTES = 4096;
const TICK_MS = 10;

/** Gives no fields for a process that has ended. */
function fieldsOf(pid: number, file: "stat" | "statm"): number[] {
  try {
    const text = readFileSync(`/proc/${pid}/${file}`, "latin1");
    return text
      .slice(text.lastIndexOf(")") + 1)
      .trim()
      .split(" ")
      .map(Number);
  } catch {
    return [];
  }
}

/** The memory that a process shares with no other, and that the kernel cannot take back. */
export function privateBytesOf(pid: number): number {
  const [, resident = 0, shared = 0] = fieldsOf(pid, "statm");
  return (resident - shared) * PAGE_BYTES;
}

export function cpuMsOf(pid: number): number {
  const [user = 0, system = 0] = fieldsOf(pid, "stat").slice(11);
  return (user + system) * TICK_MS;
}
