import { test } from "vitest";
import { expectRows } from "./support/bench.ts";

test("the benchmark ublk-read-4k boots the lab where it must", { timeout: 900_000 }, () =>
  expectRows(["ublk-read-4k"]),
);
