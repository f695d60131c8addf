import { getEventListeners } from "node:events";
import { setImmediate } from "node:timers/promises";
import { expect, test } from "vitest";
import { Device, type DeviceContext } from "../src/daemon/device.ts";
import type { DeviceRecord } from "../src/daemon/records.ts";
import type { DeviceWorker } from "../src/daemon/workers.ts";

/** A device with one attachment, whose worker notes each call and answers a turn later. */
async function attachedDevice(): Promise<{ device: Device; calls: string[] }> {
  const calls: string[] = [];
  const note = (...words: unknown[]): Promise<void> => {
    calls.push(words.join(" "));
    return setImmediate();
  };
  const worker = { host: (method: string) => note(method), device: (_: number, ...words: unknown[]) => note(...words) };
  const context = { records: { save() {}, remove() {} } } as unknown as DeviceContext;
  const device = new Device(context, worker as unknown as DeviceWorker, { serial: 1 } as DeviceRecord, async () => {});
  await device.attach("first", {});
  return { device, calls };
}

test("a client's connection keeps nothing of a device that was detached with its flushes deferred", async () => {
  const { device } = await attachedDevice();
  const gone = new AbortController().signal;
  await device.deferFlushes(true, gone);
  await device.deferFlushes(true, gone);
  expect(getEventListeners(gone, "abort")).toHaveLength(1);
  await device.detach("first", false);
  expect(getEventListeners(gone, "abort")).toHaveLength(0);
});

test("only the client that deferred flushes last ends that by going", async () => {
  const { device, calls } = await attachedDevice();
  const [earlier, later] = [new AbortController(), new AbortController()];
  await device.deferFlushes(true, earlier.signal);
  await device.deferFlushes(true, later.signal);
  earlier.abort();
  expect(calls).toEqual(["deferFlushes true", "deferFlushes true"]);
  later.abort();
  expect(calls.at(-1)).toBe("deferFlushes false");
});

test("an attach starts a shared device's trace, unless that device is on its way out", async () => {
  const { device, calls } = await attachedDevice();
  expect(await device.attach("second", { trace: true })).toBe(true);
  await device.detach("second", false);
  const leaving = device.detach("first", false);
  expect(await device.attach("third", { trace: true })).toBe(false);
  await leaving;
  expect(calls).toEqual(["startTrace", "detach"]);
});
