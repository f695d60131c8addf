import { expect, test } from "vitest";
import { BENCH, expectRows, SLOW_ROWS } from "./support/bench.ts";
import { whyNoEtcd } from "./support/etcd.ts";
import { whyNoMinio } from "./support/minio.ts";
import { output, run } from "./support/run.ts";

const NEED_SERVERS = ["resume-remote", "gateway-exec", "schedule-1000", "locality-bytes", "claim"];
/** Loading the rows takes seconds, so several share a process. */
const ROWS_AT_ONCE = 8;

const ids = (await output(process.execPath, [BENCH, "--list"])).split("\n");
const plain = ids.filter((id) => ![...NEED_SERVERS, ...SLOW_ROWS].includes(id));
const groups = Map.groupBy(plain, (_, index) => Math.floor(index / ROWS_AT_ONCE)).values();

for (const group of groups) {
  test(`${group.join(", ")} run at a small size`, { timeout: 900_000 }, () => expectRows(group));
}

test("those that need conda-forge's servers run at a small size", { timeout: 900_000 }, async ({ skip }) => {
  const reason = whyNoMinio() ?? whyNoEtcd();
  skip(reason !== undefined, reason);
  await expectRows(ids.filter((id) => NEED_SERVERS.includes(id)));
});

test("an unknown benchmark is named", async () => {
  expect(await run(process.execPath, [BENCH, "nope"])).toMatchObject({
    status: 2,
    stderr: expect.stringContaining("nope"),
  });
});
