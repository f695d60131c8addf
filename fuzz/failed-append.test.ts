import { expect, test } from "vitest";
import { Disk } from "../packages/overlaybd/src/index.ts";
import { Random } from "./random.ts";
import { SimulatedMachine } from "./simulated-machine.ts";

// The seed decides whether the failed journal entry arrives.
test.each([1, 2, 3, 4, 5, 6, 7, 8])("a failed discard never hides a later write, with seed %i", async (seed) => {
  const machine = new SimulatedMachine(new Random(seed));
  const open = () => machine.complete(Disk.open({ upper: "/upper", size: 512, fileSystem: machine.files }));
  const disk = await open();
  disk.write(0, 512, Buffer.alloc(512, 1));
  machine.plan("EIO", 0);
  expect(() => disk.discard(0, 512)).toThrow(/EIO/);
  disk.write(0, 512, Buffer.alloc(512, 2));
  machine.restart(false);
  const sector = Buffer.alloc(512);
  await (await open()).read(0, 512, sector);
  expect(sector).toEqual(Buffer.alloc(512, 2));
});
