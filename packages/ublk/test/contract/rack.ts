import assert from "node:assert/strict";
import { BAY_BYTES, BAYS, type FrontEnd } from "../../src/index.ts";
import { digest, KiB, MiB, noise, readAt, sync, writeAt } from "../support/io.ts";
import { contentOf, type Rig } from "../support/rig.ts";
import type { Runner } from "../support/runner.ts";

/** What a rack and its drives promise on either front end. */
export function rackContract({ test }: Runner, frontEnd: FrontEnd, rig: Rig): void {
  const attachRack = () => rig.attach({ kind: "rack", upper: undefined, frontEnd });

  test("drives come and go in an open rack, and all else reads as zeros", async () => {
    await using rack = await attachRack();
    const bytes = noise("drive", MiB);
    const lowers = [await rig.layer(MiB, [0, bytes])];
    const start = BAYS * BAY_BYTES;
    assert.deepEqual(await readAt(rack.path, start, 4 * KiB), Buffer.alloc(4 * KiB));
    const bay = { rack: rack.id, number: BAYS };
    const drive = await rig.attach({ kind: "drive", bay, lowers });
    assert.deepEqual([drive.path, drive.bay, drive.size], [rack.path, bay, MiB]);
    const padded = Buffer.concat([Buffer.alloc(4 * KiB), bytes], MiB + 8 * KiB);
    assert.equal(digest(await readAt(rack.path, start - 4 * KiB, padded.length)), digest(padded));
    await assert.rejects(rig.attach({ kind: "drive", bay, lowers }), { code: "DEVICE_BUSY" });
    assert.deepEqual(await readAt(rack.path, start, 4 * KiB), bytes.subarray(0, 4 * KiB));
    await rig.daemon.detach(drive.id);
    assert.deepEqual(await readAt(rack.path, start, 4 * KiB), Buffer.alloc(4 * KiB));
  });

  test("only a writable drive's own bytes can be written, and a refusal is no full disk", async () => {
    await using rack = await attachRack();
    const lowers = [await rig.layer(MiB, [0, noise("kept", MiB)])];
    await using _readOnly = await rig.attach({
      kind: "drive",
      bay: { rack: rack.id, number: 1 },
      lowers,
      upper: undefined,
    });
    await using _writable = await rig.attach({ kind: "drive", bay: { rack: rack.id, number: 2 }, lowers });
    for (const position of [0, BAY_BYTES, 2 * BAY_BYTES + MiB, 3 * BAY_BYTES]) {
      await assert.rejects(writeAt(rack.path, position, noise("refused", 4 * KiB)), { code: "EIO" });
    }
    await writeAt(rack.path, 2 * BAY_BYTES, noise("written", 4 * KiB));
    assert.deepEqual(await readAt(rack.path, BAY_BYTES, 4 * KiB), noise("kept", 4 * KiB));
    await assert.rejects(rig.daemon.flush(rack.id), { code: "DEVICE_BAD_REQUEST" });
    await assert.rejects(rig.attach({ kind: "drive", lowers }), /takes a bay/);
  });

  test("a drive is flushed, sealed and read through a crash, and outlasts its rack", async () => {
    const rack = await attachRack();
    await using drive = await rig.attach({ kind: "drive", bay: { rack: rack.id, number: 7 }, size: MiB });
    const bytes = noise("crash", MiB);
    await writeAt(rack.path, 7 * BAY_BYTES, bytes);
    await sync(rack.path);
    assert.ok((await rig.counts(drive.id)).flushes > 0);
    await rig.killDaemon();
    assert.equal(digest(await readAt(rack.path, 7 * BAY_BYTES, MiB)), digest(bytes));
    await rig.daemon.detach(rack.id);
    const { lowers } = await rig.daemon.snapshot(drive.id, { path: rig.path("sealed") });
    assert.equal(digest(await contentOf(lowers)), digest(bytes));
  });
}
