import { readFileSync } from "node:fs";
import { processesOf, vmsOf } from "../../test/support/leftovers.ts";

const kibibytes = (text: string, name: string): number => Number(text.match(`\n${name}:\\s+(\\d+) kB`)?.[1] ?? 0);

/** A page that several processes map is divided among them, so the sum counts it once. */
function mebibytesOf(pid: number): number {
  const read = (file: string): string => readFileSync(`/proc/${pid}/${file}`, "utf8");
  return (kibibytes(read("smaps_rollup"), "Pss") + kibibytes(read("status"), "VmPTE")) / 1024;
}

/** What a data directory's processes take, in MiB: their memory, their page tables and the page cache that they map. */
export function hostMemoryOf(directory: string): { vmms: number; rest: number } {
  const sum = (found: { pid: number }[]): number => found.reduce((total, { pid }) => total + mebibytesOf(pid), 0);
  const vmms = vmsOf(directory);
  const rest = processesOf(directory).filter(({ pid }) => !vmms.some((vmm) => vmm.pid === pid));
  return { vmms: sum(vmms), rest: sum(rest) };
}
