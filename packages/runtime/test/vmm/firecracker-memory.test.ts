import { writeSync } from "node:fs";
import { mkdtempDisposable, open } from "node:fs/promises";
import { expect, test } from "vitest";
import { pagesInFile, touchedInMappings } from "../../src/vmm/firecracker-memory.ts";
import { PAGE_BYTES, type Range } from "../../src/vmm/page-map.ts";

const GIB = 2 ** 30;
const LOW = 0x7f40_0000_0000;
const HIGH = 0x7f00_0000_0000;

const mapping = (address: number, length: number, offset: number): string =>
  `${address.toString(16)}-${(address + length).toString(16)} rw-p ${offset.toString(16)} 00:2f 7    /memory`;

test("scattered pages of a 64 GiB guest are all found, while other work goes on", async () => {
  await using directory = await mkdtempDisposable("/dev/shm/varve-changes-");
  await using file = await open(`${directory.path}/changes`, "w+");
  await file.truncate(64 * GIB);
  const ranges = Array.from({ length: 5000 }, (_, index): Range => [index * 12 * 2 ** 20, PAGE_BYTES]);
  for (const [index, [offset]] of ranges.entries()) writeSync(file.fd, `page ${index}`, offset);
  let turned = false;
  setImmediate(() => {
    turned = true;
  });
  const pages = await pagesInFile(file.fd, 64 * GIB);
  expect(turned).toBe(true);
  expect(pages.written).toEqual(ranges);
  const page = Buffer.alloc(PAGE_BYTES);
  await pages.read(ranges.slice(-1), page);
  expect(page.toString("utf8", 0, 9)).toBe("page 4999");
});

test("touched pages are given by their place in the file, across the gap and without what the guest has freed", async () => {
  // An 8 GiB guest that has freed its second GiB. The later region lies lower, as mappings do.
  const maps = [
    mapping(HIGH, 5 * GIB, 3 * GIB),
    mapping(LOW, GIB, 0),
    `${(LOW + GIB).toString(16)}-${(LOW + 2 * GIB).toString(16)} rw-p 00000000 00:00 0`,
    mapping(LOW + 2 * GIB, GIB, 2 * GIB),
  ].join("\n");
  const scans: Range[] = [];
  const touched = await touchedInMappings(maps, async (address, size) => {
    scans.push([address, size]);
    const ends: Range[] = [
      [0, PAGE_BYTES],
      [size - PAGE_BYTES, PAGE_BYTES],
    ];
    return address === LOW ? ends.toSpliced(1, 0, [GIB - PAGE_BYTES, GIB + 2 * PAGE_BYTES]) : ends;
  });
  expect(scans).toEqual([
    [LOW, 3 * GIB],
    [HIGH, 5 * GIB],
  ]);
  expect(touched).toEqual([
    [0, PAGE_BYTES],
    [GIB - PAGE_BYTES, PAGE_BYTES],
    [2 * GIB, PAGE_BYTES],
    [3 * GIB - PAGE_BYTES, 2 * PAGE_BYTES],
    [8 * GIB - PAGE_BYTES, PAGE_BYTES],
  ]);
});

test("mappings that would send the server through a whole address space are refused", async () => {
  const many = [0, 1, 2, 3].map((index) => mapping(HIGH + index * GIB, PAGE_BYTES, 0)).join("\n");
  for (const maps of [many, mapping(GIB, 2 ** 45, 0)]) {
    await expect(touchedInMappings(maps, async () => [])).rejects.toMatchObject({ code: "VM_FAILED" });
  }
});
