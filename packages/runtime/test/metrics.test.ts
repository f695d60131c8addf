import { pino } from "pino";
import { Registry } from "prom-client";
import { expect, test, vi } from "vitest";
import { GuestError } from "../src/guest/index.ts";
import { idOf, OperationMetrics } from "../src/metrics/operations.ts";
import { addReadings } from "../src/metrics/readings.ts";

const coded = (code: string): Error => Object.assign(new Error(code), { code });
const samplesOf = async (registry: Registry): Promise<string[]> =>
  (await registry.metrics()).split("\n").filter((line) => /^\w/.test(line));

test.each([
  [coded("SNAPSHOT_NOT_FOUND"), "refused"],
  [coded("NOT_FOUND"), "refused"],
  [Object.assign(new Error("client gone"), { statusCode: 499 }), "refused"],
  [new SuppressedError(coded("VM_FAILED"), coded("NODE_FULL"), "full, and not undone"), "full"],
  [coded("SNAPSHOT_INCOMPATIBLE"), "refused"],
  [coded("IMAGE_REGISTRY"), "refused"],
  [new GuestError("ENOENT", "the image has no shell"), "refused"],
  [coded("IMAGE_LOCAL"), "failed"],
  [coded("DEVICE_NOT_FOUND"), "failed"],
  [new TypeError("a fault"), "failed"],
])("an operation that ends in %s counts as %s", async (error, outcome) => {
  const registry = new Registry();
  const operations = new OperationMetrics(registry, pino({ enabled: false }));
  await expect(operations.time("pause", "a", () => Promise.reject(error))).rejects.toBe(error);
  expect((await samplesOf(registry)).filter((line) => /_count.* 1$/.test(line))).toEqual([
    `varve_operation_seconds_count{operation="pause",outcome="${outcome}"} 1`,
  ]);
});

test("an operation's line in the log names its sandbox, even one that it made", async () => {
  const lines: unknown[] = [];
  const logger = pino({ level: "debug" }, { write: (line) => void lines.push(JSON.parse(line)) });
  const operations = new OperationMetrics(new Registry(), logger);
  await operations.time("create", idOf, async () => ({ id: "new" }));
  await operations.time("pause", "old", async () => {});
  expect(lines).toMatchObject([{ sandboxId: "new" }, { sandboxId: "old" }]);
});

test("a scrape reads a source once, and shows no false zero while it is missing", async () => {
  const registry = new Registry();
  const read = vi.fn<() => Promise<number | undefined>>();
  addReadings(registry, read, [
    { name: "reads_total", help: "A counter", value: (count) => count },
    { name: "size", help: "A gauge", label: "kind", value: (count) => ({ disk: count, memory: 0 }) },
  ]);
  for (const count of [3, undefined, 5]) {
    read.mockResolvedValue(count);
    const expected = [`reads_total ${count}`, `size{kind="disk"} ${count}`, 'size{kind="memory"} 0'];
    expect(await samplesOf(registry)).toEqual(count ? expected : []);
  }
  expect(read).toHaveBeenCalledTimes(3);
});
