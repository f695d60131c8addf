import { join } from "node:path";
import { expect, test } from "vitest";
import { python } from "../../../../test/support/python.ts";
import { TestServer } from "../../../../test/support/server.ts";

test("the Python SDK works, both synchronously and with asyncio", { timeout: 600_000 }, async () => {
  await using server = await TestServer.start();
  expect(await python([join(import.meta.dirname, "sdk_check.py")], { env: server.env })).toBe("both passed");
});
