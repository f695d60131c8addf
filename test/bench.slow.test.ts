import { test } from "vitest";
import { expectRows, SLOW_ROWS } from "./support/bench.ts";

test.each(SLOW_ROWS)("the benchmark %s runs at a small size", { timeout: 900_000 }, (id) => expectRows([id]));
