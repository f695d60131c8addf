import { join } from "node:path";
import { expect, test } from "vitest";
import { whyNoMinio } from "./support/minio.ts";
import { output, run } from "./support/run.ts";

const BENCH = join(import.meta.dirname, "../bench/run.ts");
const ids = (await output(process.execPath, [BENCH, "--list"])).split("\n");

// This file is the last to start, and would leave the other cores idle.
test.concurrent.for(ids)(
  "the benchmark %s runs at a small size",
  { timeout: 600_000 },
  async (id, { expect, skip }) => {
    if (id === "resume-remote") skip(whyNoMinio() !== undefined, whyNoMinio());
    const [row] = JSON.parse(await output(process.execPath, [BENCH, id, "--small", "--json"]));
    expect(row).toEqual({
      id,
      unit: expect.any(String),
      value: expect.any(Number),
      baseline: expect.any(Number),
      ratio: row.value / row.baseline,
    });
  },
);

test("an unknown benchmark is named", async () => {
  expect(await run(process.execPath, [BENCH, "nope"])).toMatchObject({
    status: 2,
    stderr: expect.stringContaining("nope"),
  });
});
