import { mkdtempDisposable, readdir } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { eventually } from "../../../test/support/guests.ts";
import { seedRepository } from "../../../test/support/server.ts";
import { Runtime } from "../src/runtime.ts";

test("a pause ends after its retention, which any server can change", async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-retention-"));
  const repository = join(directory.path, "repository");
  await seedRepository(repository);
  const open = (name: string) => Runtime.open({ dataDirectory: join(directory.path, name), repository, poolSize: 0 });
  await using second = await open("second");
  await using first = await open("first");
  const { id } = await first.sandboxes.create({ template: "base", timeoutMs: 600_000, retentionMs: 3_600_000 });
  await first.sandboxes.pause(id);
  await first.publishAll();

  await second.sandboxes.setRetention(id, undefined);
  await second.publishAll();
  await eventually(async () => expect(await readdir(join(repository, "paused", id))).toHaveLength(1));
  // The first server finds its own record outdated, and takes the new one.
  await first.sandboxes.connect(id, { timeoutMs: 600_000 });
  expect((await first.sandboxes.get(id)).retentionMs).toBeUndefined();

  await first.sandboxes.setRetention(id, 1);
  await setTimeout(500);
  expect((await first.sandboxes.get(id)).state).toBe("running");
  await first.sandboxes.pause(id);
  await eventually(async () => {
    expect(first.sandboxes.find(id)).toBeUndefined();
    expect(await readdir(join(repository, "paused", id)).catch(() => [])).toEqual([]);
  });
});
