// The contract of the repository's seam, and the races that collection must win, on each kind of store.
import { createHash, randomBytes } from "node:crypto";
import { mkdtempDisposable, readdir, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { LayerOpener } from "@varve/oci-lazy";
import * as fc from "fast-check";
import { afterAll, beforeAll, describe, expect, test, vi } from "vitest";
import { Minio, whyNoMinio } from "../../../test/support/minio.ts";
import { newId } from "../src/ids.ts";
import { encodeDocument, keys } from "../src/repository/documents.ts";
import type { ObjectStore } from "../src/repository/objects.ts";
import { openObjectStore, Repository } from "../src/repository/repository.ts";
import { Survey } from "../src/repository/survey.ts";
import { sweepBlobs } from "../src/repository/sweep.ts";

const cleanup = new AsyncDisposableStack();
const noMinio = whyNoMinio();
let directory: string;
let minio: Minio;
beforeAll(async () => {
  directory = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-objects-"))).path;
  if (noMinio) return;
  minio = cleanup.use(await Minio.start());
  for (const [name, value] of Object.entries(minio.env)) vi.stubEnv(name, value);
});
afterAll(() => cleanup.disposeAsync());

const digestOf = (bytes: Uint8Array) => `sha256:${createHash("sha256").update(bytes).digest("hex")}`;
const signal = new AbortController().signal;

describe.each([
  { kind: "a directory", skip: undefined, address: () => join(directory, newId()) },
  {
    kind: `S3${noMinio ? ` (skipped: ${noMinio})` : ""}`,
    skip: noMinio,
    address: () => minio.repository(`a b/${newId()}`),
  },
])("$kind", ({ skip, address }) => {
  const open = async () => cleanup.use(await openObjectStore(address()));
  const it = test.skipIf(skip);

  it("writes, reads, lists and deletes", async () => {
    const objects = await open();
    expect([await objects.get("names/a/1"), await objects.has("names/a/1"), await objects.list("names/")]).toEqual([
      undefined,
      false,
      [],
    ]);
    await objects.put("names/a/1", Buffer.from("one"));
    await objects.put("names/a+b=c.d/2", new Uint8Array());
    await objects.put("names/a/1", Buffer.from("again"));
    expect(String(await objects.get("names/a/1"))).toBe("again");
    expect(await objects.list("names/a/")).toEqual([
      { key: "names/a/1", size: 5, modifiedAt: expect.closeTo(Date.now(), -6) },
    ]);
    await objects.delete("names/a/1");
    await objects.delete("names/a/1");
    expect((await objects.list("names/")).map(({ key }) => key)).toEqual(["names/a+b=c.d/2"]);
  });

  it("lists more than one page", async () => {
    const objects = await open();
    for (let batch = 0; batch < 21; batch++) {
      const put = (_: unknown, index: number) =>
        objects.putIfAbsent(`used/${batch}-${index}`, new Uint8Array(), { durable: false });
      await Promise.all(Array.from({ length: 50 }, put));
    }
    expect(await objects.list("used/")).toHaveLength(1050);
  });

  it("stores a file of several parts where the block daemon can read it", async () => {
    const objects = await open();
    const bytes = randomBytes(17 * 2 ** 20);
    const [path, digest] = [join(directory, newId()), digestOf(bytes)];
    await writeFile(path, bytes);
    await objects.putFile(keys.blob(digest), path);
    await objects.removeAbandoned(Date.now() + 1000);
    await using opener = new LayerOpener();
    await using source = await opener.open(objects.locate(keys.blob(digest), { digest, size: bytes.length }));
    const tail = Buffer.alloc(100);
    await source.read(bytes.length - 100, 100, tail, 0);
    expect(tail).toEqual(bytes.subarray(-100));
  });

  it("gives a claim to exactly one of many servers, and only that one can give it up", async () => {
    const objects = await open();
    const ids = await Promise.all([1, 2, 3].map(() => Repository.identify(objects)));
    expect(new Set(ids).size).toBe(1);
    const servers = Array.from({ length: 8 }, () => new Repository(objects, ids[0], newId()));
    const won = await Promise.all(servers.map((server) => server.claim("pause")));
    expect(won.filter(Boolean)).toHaveLength(1);
    const [winner, loser] = [servers[won.indexOf(true)], servers[won.indexOf(false)]];
    await loser.unclaim("pause");
    expect([await winner.claim("pause"), await loser.claim("pause")]).toEqual([true, false]);
    await winner.unclaim("pause");
    expect(await loser.claim("pause")).toBe(true);
  });
});

/** Lets `scheduler` alone choose the order of requests, so that a seed replays it. */
function scheduled(contents: Map<string, Buffer>, scheduler: fc.Scheduler): ObjectStore {
  const inTurn = <T>(act: () => T) => scheduler.schedule(Promise.resolve()).then(act);
  const listing = (folder: string) =>
    [...contents.keys()].filter((key) => key.startsWith(folder)).map((key) => ({ key, size: 0, modifiedAt: 0 }));
  const store: Partial<ObjectStore> = {
    get: (key) => inTurn(() => contents.get(key)),
    has: (key) => inTurn(() => contents.has(key)),
    put: (key, bytes) => inTurn(() => void contents.set(key, Buffer.from(bytes))),
    delete: (key) => inTurn(() => void contents.delete(key)),
    list: (folder) => inTurn(() => listing(folder)),
  };
  return store as ObjectStore;
}

test("in any order of requests, a collector never deletes a blob that another server publishes", async () => {
  const outcomes = { deletedFirst: 0, spared: 0 };
  const race = fc.asyncProperty(fc.scheduler(), fc.nat(6), async (scheduler, headStart) => {
    const id = "repository";
    const objects = new Map([[keys.header, encodeDocument({ id })]]);
    const [publisher, collector] = ["p", "c"].map((name) => new Repository(scheduled(objects, scheduler), id, name));
    const bytes = Buffer.from("garbage that is about to be wanted again");
    const digest = digestOf(bytes);
    objects.set(keys.blob(digest), bytes);

    const publish = async () => {
      for (let step = 0; step < headStart; step++) await publisher.objects.has(keys.header);
      await publisher.hold([{ digest, id: "blob" }], signal);
      if (!(await publisher.objects.has(keys.blob(digest)))) await publisher.objects.put(keys.blob(digest), bytes);
      await publisher.objects.put(keys.image("key"), encodeDocument({ layer: { digest, size: bytes.length } }));
      await publisher.objects.delete(keys.hold("p", digest, "blob"));
    };
    const [deleted] = await scheduler.waitFor(
      Promise.all([sweepBlobs(collector, new Survey(collector), [digest]), publish()]),
    );
    outcomes[deleted.length > 0 ? "deletedFirst" : "spared"]++;
    expect(objects.has(keys.blob(digest))).toBe(true);
  });
  await fc.assert(race, { seed: 1, numRuns: 60 });
  expect(Math.min(outcomes.deletedFirst, outcomes.spared)).toBeGreaterThan(0);
});

test.each([
  "s3://",
  "s3://key:secret@bucket",
  "s3://bucket?endpont=x",
  "s3://bucket?endpoint=host:9000",
  "gs://bucket",
])("%s is refused with the right form", (address) => expect(openObjectStore(address)).rejects.toThrow(/s3:\/\/BUCKET/));

test("a server that opens a directory again removes the writes that it had begun, and no other's", async () => {
  const root = join(directory, newId());
  await openObjectStore(root, "one");
  for (const name of ["one.a", "one-more.a", "two.a"]) await writeFile(join(root, "incoming", name), "half");
  await openObjectStore(root, "one");
  expect((await readdir(join(root, "incoming"))).sort()).toEqual(["one-more.a", "two.a"]);
});
