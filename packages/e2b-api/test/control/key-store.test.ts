import { mkdir, mkdtempDisposable, stat, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, test } from "vitest";
import { FileKeyStore } from "../../src/keys/file-store.ts";
import { Keyring } from "../../src/keys/keyring.ts";

const holder = { team: "acme", admin: false, name: "" };

test("changes made at once are all kept, and one that fails changes nothing", async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-keys-"));
  const path = join(directory.path, "keys.json");
  const keyring = new Keyring(await FileKeyStore.open(path), "the server's");
  const made = await Promise.all(Array.from({ length: 5 }, () => keyring.create(holder)));
  const limits = [{ sandboxes: 1 }, { cpuCount: 2 }];
  await Promise.all(limits.map((limit) => keyring.store.changeQuota("acme", (before) => ({ ...before, ...limit }))));
  await mkdir(`${path}.new`);
  await expect(keyring.store.setKey(made[0].record.id, undefined)).rejects.toThrow();

  for (const ring of [keyring, new Keyring(await FileKeyStore.open(path), "the server's")]) {
    expect(made.map(({ key }) => ring.callerOf(key))).toEqual(Array(5).fill({ team: "acme", admin: false }));
    expect([ring.callerOf(made[0].record.digest), ring.callerOf("")]).toEqual([undefined, undefined]);
    expect(ring.store.quotas.get("acme")).toEqual({ sandboxes: 1, cpuCount: 2 });
  }
  expect((await stat(path)).mode & 0o777).toBe(0o600);
});

test.each([
  ['{"version": 2}', /version: .*Upgrade Varve/],
  ['{"version": 1, "keys": [', /keys\.json.*Restore it from a backup/],
])("the file %s is refused, not taken for empty", async (contents, message) => {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-keys-"));
  await writeFile(join(directory.path, "keys.json"), contents);
  await expect(FileKeyStore.open(join(directory.path, "keys.json"))).rejects.toThrow(message);
});
