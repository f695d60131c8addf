import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { Runtime } from "@varve/runtime";
import { expect, test } from "vitest";
import { seedRepository } from "./support/server.ts";

const TIMEOUT = { timeoutMs: 900_000 };

const write = ({ volumes }: Runtime, id: string, content: string): Promise<unknown> =>
  volumes.withFiles({ id, path: "/note", writes: true }, (files, path) =>
    files.write(path, Readable.from([Buffer.from(content)]), { force: true }),
  );
const read = ({ volumes }: Runtime, id: string): Promise<string> =>
  volumes.withFiles({ id, path: "/note", writes: false }, async (files, path) => text((await files.read(path)).read()));

test("a fenced server's volumes are freed or follow their sandboxes, and it publishes nothing more", async () => {
  await using resources = new AsyncDisposableStack();
  const { path } = resources.use(await mkdtempDisposable(join(tmpdir(), "varve-fencing-")));
  const repository = join(path, "repository");
  await seedRepository(repository);
  const open = async (name: string): Promise<Runtime> => {
    const runtime = resources.use(await Runtime.open({ dataDirectory: join(path, name), repository, poolSize: 0 }));
    const { sandboxes } = runtime;
    resources.defer(
      async () => void (await Promise.all(sandboxes.list({ state: "running" }).map(({ id }) => sandboxes.kill(id)))),
    );
    return runtime;
  };
  const [dead, heir] = [await open("dead"), await open("heir")];
  const mounted = async (name: string): Promise<{ volume: string; sandbox: string }> => {
    const { id: volume } = await dead.volumes.create({ team: "default", name, sizeMiB: 128 });
    const volumeMounts = [{ name, path: "/data" }];
    const { id: sandbox } = await dead.sandboxes.create({ template: "base", volumeMounts, ...TIMEOUT });
    await write(dead, volume, "published");
    await dead.sandboxes.pause(sandbox);
    return { volume, sandbox };
  };
  const [gone, kept] = await Promise.all([mounted("gone"), mounted("kept")]);
  await dead.publishAll();
  await dead.sandboxes.resume(gone.sandbox, TIMEOUT);
  await write(dead, gone.volume, "never published");

  let isFenced = true;
  dead.volumes.guardWith(() => (isFenced ? Promise.reject(new Error("fenced")) : undefined));
  await heir.sandboxes.get(kept.sandbox);
  await heir.volumes.releaseServer(dead.node().id, (id) => (id === kept.sandbox ? "kept" : "gone"));
  expect(await heir.volumes.find(gone.volume)).toMatchObject({ holders: [], published: true });
  expect(await heir.volumes.serverOf({ id: kept.volume })).toBe(heir.node().id);
  await expect(write(dead, gone.volume, "too late")).rejects.toThrow("fenced");
  await expect(dead.sandboxes.resume(kept.sandbox, TIMEOUT)).rejects.toThrow("fenced");

  await dead.sandboxes.kill(gone.sandbox);
  await dead.volumes.abandon();
  isFenced = false;
  await dead.publishAll();
  expect(await read(dead, gone.volume)).toBe("published");
  expect((await heir.sandboxes.resume(kept.sandbox, TIMEOUT)).volumeMounts).toMatchObject([{ name: "kept" }]);
  expect(await read(heir, kept.volume)).toBe("published");
});
