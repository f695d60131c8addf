import { expect, test } from "vitest";
import { parseAge, parseDuration, parseLargeSize, parseMebibytes, parseSize } from "../src/arguments.ts";
import { nameOf } from "../src/commands/template.ts";

test("sizes and durations are taken as people type them", () => {
  expect(["512", "20GiB", "20 gb", "1.5K"].map(parseSize)).toEqual([512, 20 * 2 ** 30, 20 * 2 ** 30, 1536]);
  expect(["512", "2G", "1.5 GiB"].map(parseMebibytes)).toEqual([512, 2048, 1536]);
  expect(["300", "90s", "5m", "5 min", "1.5H", "30 days"].map(parseDuration)).toEqual([
    300, 90, 300, 300, 5400, 2_592_000,
  ]);
  expect(["1h30m", "2 hrs 5 min", " 1w "].map(parseDuration)).toEqual([5400, 7500, 604_800]);
  expect([".5 GB", "2 gigabytes", "512 bytes"].map(parseSize)).toEqual([2 ** 29, 2 ** 31, 512]);
  expect(["0", "500 b", "1048576"].map(parseLargeSize)).toEqual([0, 500, 2 ** 20]);
  expect(["0", "30s"].map(parseAge)).toEqual([0, 30]);
});

test.each(["", "-1", "5ms", "1 month", "1e3", "1h30", "1.2.3", "1,5 GB", "9".repeat(30)])("%j is neither", (text) => {
  expect(() => parseDuration(text)).toThrow(/such as/);
  expect(() => parseSize(text)).toThrow(/such as/);
});

test.each([
  ["ubuntu:24.04", "ubuntu"],
  ["registry.test:5000/team/My.App@sha256:00", "my-app"],
  ["oci:/srv/layout/:v1", "layout"],
  ["docker-archive:/tmp/app.tar.gz", "app"],
])("a template of %s is named %s", (image, name) => {
  expect(nameOf(image)).toBe(name);
});
