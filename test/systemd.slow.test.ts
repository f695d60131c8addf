import { mkdtempDisposable } from "node:fs/promises";
import { join } from "node:path";
import { expect, test } from "vitest";
import { runInGuest } from "../lab/guest.ts";
import { CACHE } from "../lab/root.ts";
import { seedRepository } from "./support/server.ts";

const TIMEOUT_MS = 45 * 60_000;

test("under a real systemd, a restart keeps sandboxes and a shutdown pauses them", {
  timeout: TIMEOUT_MS,
}, async () => {
  // The guest sees the cache.
  await using repository = await mkdtempDisposable(join(CACHE, "systemd-test-"));
  await seedRepository(repository.path);
  const command = ["node", join(import.meta.dirname, "systemd/scenario.ts"), repository.path];
  const onOutput = (text: string): void => void process.stdout.write(text);
  expect(await runInGuest(command, { timeoutMs: TIMEOUT_MS - 60_000, oneCpu: true, onOutput })).toBe(0);
});
