import type { IncomingMessage } from "node:http";
import { expect, test } from "vitest";
import { headersFromGuest } from "../../src/proxy/headers.ts";

test("a guest cannot tell a gateway to repeat a request elsewhere", () => {
  const rawHeaders = ["X-Varve-Moved", "other", "x-varve-refused", "NODE_FULL", "X-Own", "kept"];
  expect(headersFromGuest({ headers: {}, rawHeaders } as IncomingMessage)).toEqual(["X-Own", "kept"]);
});
