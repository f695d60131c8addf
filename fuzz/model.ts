// Random operations on a disk of real files, against a flat buffer.
import assert from "node:assert/strict";
import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import * as fc from "fast-check";
import { Disk, mergeLayers, Stack, verifyLayer } from "../packages/overlaybd/src/index.ts";
import {
  CHURN_ROUNDS,
  clamped,
  contentOf,
  type Operation,
  SECTOR,
  SECTORS_AT_FIRST,
  stampsOf,
  weightedOperations,
} from "./operations.ts";

async function assertReads(device: Disk | Stack, model: Buffer, position = 0, length = model.length): Promise<void> {
  const expected = model.subarray(position, position + length);
  const actual = Buffer.alloc(length + 3, 0xee);
  if (device.tryRead(position, length, actual, 3)) assert(actual.subarray(3).equals(expected), "tryRead differs");
  await device.read(position, length, actual.fill(0xee), 3);
  assert(actual.subarray(3).equals(expected), `${length} bytes at ${position} differ`);
  assert.deepEqual([...actual.subarray(0, 3)], [0xee, 0xee, 0xee]);
}

async function run(operations: readonly Operation[]): Promise<void> {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-fuzz-"));
  await using cleanup = new AsyncDisposableStack();
  const upper = join(directory.path, "upper");
  const lowers: string[] = [];
  const snapshots: { lowers: string[]; content: Buffer }[] = [];
  let model = Buffer.alloc(SECTORS_AT_FIRST * SECTOR);
  let disk = await Disk.open({ upper, size: model.length });
  cleanup.defer(() => disk.close({ flush: false }));

  const write = (start: number, stamps: number[]): void => {
    const content = contentOf(stamps, start);
    disk.write(start * SECTOR, content.length, Buffer.concat([Buffer.of(1), content]), 1);
    content.copy(model, start * SECTOR);
  };
  const discard = (start: number, sectors: number): void => {
    disk.discard(start * SECTOR, sectors * SECTOR);
    model.fill(0, start * SECTOR, (start + sectors) * SECTOR);
  };

  for (const [step, operation] of operations.entries()) {
    const path = join(directory.path, `layer-${step}`);
    const size = model.length / SECTOR;
    switch (operation.kind) {
      case "write": {
        const { start, sectors } = clamped(operation, size);
        write(start, stampsOf(step + 1, sectors, operation.zeros));
        break;
      }
      case "discard": {
        const { start, sectors } = clamped(operation, size);
        discard(start, sectors);
        break;
      }
      case "churn":
        for (let i = 0; i < 2 * CHURN_ROUNDS; i++) write(operation.start % size, [(i % 2) * (step + 1)]);
        break;
      case "read": {
        const position = operation.position % model.length;
        await assertReads(disk, model, position, Math.min(operation.length, model.length - position));
        break;
      }
      case "grow":
        model = Buffer.concat([model, Buffer.alloc(operation.sectors * SECTOR)]);
        disk.grow(model.length);
        break;
      case "flush":
        await disk.flush();
        break;
      case "snapshot":
        if (await disk.snapshot(path)) lowers.push(path);
        snapshots.push({ lowers: [...lowers], content: Buffer.from(model) });
        break;
      case "merge": {
        if (lowers.length === 0) break;
        const start = operation.start % lowers.length;
        const count = 1 + (operation.count % (lowers.length - start));
        await mergeLayers(lowers.splice(start, count, path), path, operation.output);
        await verifyLayer(path);
        await disk.replaceLowers(start, count, path);
        break;
      }
      case "reopen":
        await disk.close({ flush: operation.flush });
        disk = await Disk.open({ lowers, upper });
    }
    assert.equal(disk.size, model.length);
  }
  await assertReads(disk, model);
  for (const snapshot of snapshots) {
    await using stack = await Stack.open(snapshot.lowers);
    assert.equal(stack.size, snapshot.content.length);
    await assertReads(stack, snapshot.content);
  }
}

export const modelProperty = fc.asyncProperty(
  fc.array(fc.oneof(...weightedOperations), { maxLength: 80, size: "max" }),
  run,
);
