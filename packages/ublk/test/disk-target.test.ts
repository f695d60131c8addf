import { setImmediate } from "node:timers/promises";
import type { Disk } from "@varve/overlaybd";
import { expect, test } from "vitest";
import { isOlderRelease, RELEASE } from "../src/control/release.ts";
import { DiskTarget } from "../src/daemon/worker/disk-target.ts";
import { DeviceError } from "../src/errors.ts";

const outage = new DeviceError("REMOTE_UNAVAILABLE", "no answer");
const damage = new DeviceError("OVERLAYBD_CORRUPT", "bad block");

/** A real outage takes a minute to be declared, so this disk fails its reads with the given errors at once. */
function failingDisk(...errors: Error[]): Disk {
  const read = async (): Promise<void> => {
    if (errors.length > 0) throw errors.shift();
  };
  return { size: 512, read } as unknown as Disk;
}

const read = (target: DiskTarget): Promise<void> => target.read(0, 512, new Uint8Array(512), 0);

test("only a patient target waits out an outage, and it waits for nothing else", async () => {
  const reported: unknown[] = [];
  const patient = new DiskTarget(512, { patient: true }, (error) => reported.push(error));
  await patient.open(failingDisk(damage, new Error("wrapped", { cause: outage })));
  await expect(read(patient)).rejects.toBe(damage);
  await read(patient);
  expect(reported).toHaveLength(1);
  const hasty = new DiskTarget(512, {}, () => {});
  await hasty.open(failingDisk(outage));
  await expect(read(hasty)).rejects.toBe(outage);
});

test("requests wait for a disk that an outage keeps from opening, and fail for a damaged one", async () => {
  const target = new DiskTarget(512, {}, () => {});
  const failed = read(target);
  target.failToOpen(damage);
  await expect(failed).rejects.toBe(damage);
  target.failToOpen(outage);
  const waiting = read(target);
  await setImmediate();
  await expect(target.disk).rejects.toThrow();
  await target.open(failingDisk());
  await expect(waiting).resolves.toBeUndefined();
});

test("releases are compared by number", () => {
  expect(["0.0.10", RELEASE, "1000.0.0"].map(isOlderRelease)).toEqual([true, false, false]);
});
