import { open } from "node:fs/promises";
import { expect, onTestFinished, test, vi } from "vitest";
import { LayerWriter, packRawImage, Stack } from "../src/index.ts";
import { COMMITTED_ENTRIES_MAX } from "../src/layer-writer.ts";
import { contents, GIB, MIB, noise, scratch, sha256 } from "./support.ts";

test("once entries run short, short holes are stored as data and long ones are not", async () => {
  // A real shortage takes gigabytes.
  const { create } = LayerWriter;
  const spy = vi.spyOn(LayerWriter, "create").mockImplementation(async (path, options) => {
    const writer = await create(path, options);
    writer.expectEntries(COMMITTED_ENTRIES_MAX - 12);
    return writer;
  });
  onTestFinished(() => spy.mockRestore());
  const path = scratch();
  const expected = Buffer.alloc(MIB);
  await using raw = await open(path("raw"), "w");
  for (let at = 0; at < MIB; at += 8192) {
    noise(4096, at).copy(expected, at);
    await raw.write(expected, at, 4096, at);
  }
  await raw.write(noise(4096), 0, 4096, GIB - 4096);
  await packRawImage(path("raw"), path("layer"), { sync: false });
  await using stack = await Stack.open([path("layer")]);
  const extents = [...(await stack.layers[0].extents())];
  expect(extents.length).toBeLessThan(16);
  expect(extents.at(-2)).toEqual({ position: MIB - 4096, length: GIB - MIB, zeroed: true });
  expect(sha256(await contents(stack, 0, MIB))).toBe(sha256(expected));
});
