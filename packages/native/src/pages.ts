import { constants } from "node:os";
import { addon, checked } from "./addon.ts";

const native = addon as {
  pagesScanLater(fd: number, start: number, end: number, regions: BigUint64Array): Promise<number>;
};

const REGIONS_PER_CALL = 4096;

export interface PageRun {
  readonly address: number;
  readonly length: number;
  /** False for anonymous memory, such as a private mapping's written pages. */
  readonly file: boolean;
}

/** The runs of present or swapped pages in an open `/proc/PID/pagemap`, or `undefined` before Linux 6.7. */
export async function scanPages(fd: number, start: number, end: number): Promise<PageRun[] | undefined> {
  const regions = new BigUint64Array(3 * REGIONS_PER_CALL);
  const runs: PageRun[] = [];
  for (let from = start; ; from = Number(regions[regions.length - 2])) {
    const count = await native.pagesScanLater(fd, from, end, regions);
    if (count === -constants.errno.ENOTTY) return undefined;
    for (let at = 0; at < 3 * checked(count, "PAGEMAP_SCAN"); at += 3) {
      const address = Number(regions[at]);
      runs.push({ address, length: Number(regions[at + 1]) - address, file: regions[at + 2] !== 0n });
    }
    if (count < REGIONS_PER_CALL) return runs;
  }
}
