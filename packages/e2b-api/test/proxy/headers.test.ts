import type { IncomingMessage } from "node:http";
import { expect, test } from "vitest";
import { headersForGuest, headersFromGuest } from "../../src/proxy/headers.ts";
import type { Target } from "../../src/proxy/target.ts";

test("a guest cannot tell a gateway to repeat a request elsewhere", () => {
  const rawHeaders = ["X-Varve-Moved", "other", "x-varve-refused", "NODE_FULL", "X-Own", "kept"];
  expect(headersFromGuest({ headers: {}, rawHeaders } as IncomingMessage)).toEqual(["X-Own", "kept"]);
});

test.each(["X-API-Key", "X-Admin-Token", "Authorization"])("%s reaches a guest unless it holds an API key", (name) => {
  const request = { headers: {}, rawHeaders: [name, "ours", name, "theirs"], socket: {} } as IncomingMessage;
  const headers = headersForGuest(request, { sandbox: {}, port: 80, url: "/" } as Target, (text) => text === "ours");
  expect(headers).toContain("theirs");
  expect(headers).not.toContain("ours");
});
