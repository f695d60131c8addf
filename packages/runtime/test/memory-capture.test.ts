// A Python process with a private mapping stands where the VMM would.
import { spawn } from "node:child_process";
import { mkdtempDisposable, open, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { scanPages } from "@varve/native";
import { packRawImage, Stack } from "@varve/overlaybd";
import { expect, test } from "vitest";
import { captureMemory } from "../src/machine/memory-capture.ts";
import { anonymousPages, PAGE_BYTES, readEntries, readPageMap } from "../src/vmm/page-map.ts";

const PAGES = 20_000;
const MAPPER = `
import ctypes, mmap, sys
with open(sys.argv[1], 'r+b') as file: memory = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
print(ctypes.addressof(ctypes.c_char.from_buffer(memory)), flush=True)
for line in sys.stdin:
    first, end, step, byte = map(int, line.split())
    for page in range(first, end, step): memory[page * 4096 : page * 4096 + 4096] = bytes([byte]) * 4096
    print(memory[-1], flush=True)`;

test("each capture holds exactly the pages that changed, and zeros hide the layer below", async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-memory-"));
  const pathOf = (name: string) => join(directory.path, name);
  const model = Buffer.alloc(PAGES * PAGE_BYTES, 9);
  await writeFile(pathOf("flat"), model);
  await packRawImage(pathOf("flat"), pathOf("base"));
  using mapper = spawn("python3", ["-c", MAPPER, pathOf("flat")]);
  const lines = createInterface({ input: mapper.stdout })[Symbol.asyncIterator]();
  const region = {
    pid: mapper.pid ?? 0,
    address: Number((await lines.next()).value),
    size: model.length,
  };
  const fill = async (first: number, end: number, step: number, byte: number) => {
    for (let page = first; page < end; page += step) model.fill(byte, page * PAGE_BYTES, (page + 1) * PAGE_BYTES);
    mapper.stdin.write(`${first} ${end} ${step} ${byte}\n`);
    await lines.next();
  };
  const layers: string[] = [];
  const capture = async () => {
    const path = pathOf(`capture-${layers.length}`);
    await captureMemory(anonymousPages(region, await readPageMap(region)), layers, path);
    layers.push(path);
    await using stack = await Stack.open([pathOf("base"), ...layers]);
    const restored = Buffer.alloc(model.length);
    await stack.read(0, model.length, restored, 0);
    expect(restored.equals(model)).toBe(true);
    await using layer = await Stack.open([path]);
    return [...layer.extents()].reduce((pages, { length, zeroed }) => pages + (zeroed ? 0 : length / PAGE_BYTES), 0);
  };

  await fill(0, 18_000, 2, 1);
  expect(await capture()).toBe(9000);
  expect(await capture()).toBe(0);
  await fill(100, 110, 1, 0);
  await fill(0, 20, 1, 1);
  await fill(19_000, 19_500, 1, 2);
  expect(await capture()).toBe(510);

  await using pagemap = await open(`/proc/${region.pid}/pagemap`);
  const span = [pagemap.fd, region.address, region.address + region.size] as const;
  const entries = await readEntries(...span);
  expect(entries.filter(({ file }) => !file).reduce((bytes, { length }) => bytes + length, 0)).toBe(9515 * PAGE_BYTES);
  // The fallback for older kernels agrees with the scan, wherever there is one.
  const scanned = await scanPages(...span);
  if (scanned) expect(scanned.filter(({ file }) => !file)).toEqual(entries.filter(({ file }) => !file));
});
