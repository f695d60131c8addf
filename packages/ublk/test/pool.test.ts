import { setImmediate } from "node:timers/promises";
import { expect, test } from "vitest";
import { UblkDevice } from "../src/ublk/device.ts";
import type { UblkDriver } from "../src/ublk/driver.ts";
import { WarmPool } from "../src/ublk/pool.ts";

/** The lab's kernel sets root no limit on devices, so this one does. */
function kernelWithRoomFor(limit: number) {
  const kernel = {
    devices: 0,
    attempts: 0,
    async create() {
      kernel.attempts++;
      if (kernel.devices === limit) throw new Error("no room");
      kernel.devices++;
      return { remove: async () => void kernel.devices-- };
    },
  };
  return kernel;
}

test("spares are made ahead, handed out without asking the kernel, and removed with the pool", async () => {
  const kernel = kernelWithRoomFor(10);
  {
    await using pool = new WarmPool(2, kernel.create);
    pool.fill();
    await setImmediate();
    expect(kernel.attempts).toBe(2);
    await pool.take();
    expect(kernel.attempts).toBe(2);
  }
  expect(kernel.devices).toBe(1);
});

test("at the limit each request asks once, the pool never, and filling resumes when there is room", async () => {
  const kernel = kernelWithRoomFor(3);
  await using pool = new WarmPool(2, kernel.create);
  const take = async () => {
    try {
      return await pool.take();
    } finally {
      pool.fill();
      await setImmediate();
    }
  };
  const taken = [await take(), await take(), await take()];
  expect(kernel.attempts).toBe(4);
  await expect(take()).rejects.toThrow("no room");
  await expect(take()).rejects.toThrow("no room");
  expect(kernel.attempts).toBe(6);
  for (const device of taken) await device.remove();
  await take();
  expect(kernel.devices).toBe(3);
});

test.for(["EACCES", "ENOSPC"])("the driver's %s is explained as its limit", async (code) => {
  const driver = { supports: () => false, control: () => Promise.reject(Object.assign(new Error(code), { code })) };
  await expect(UblkDevice.create(driver as unknown as UblkDriver)).rejects.toMatchObject({
    code: "DEVICE_LIMIT",
    message: expect.stringContaining("ublks_max"),
  });
});
