import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { afterAll, beforeAll, describe, expect, test, vi } from "vitest";
import { Minio, whyNoMinio } from "../../../test/support/minio.ts";
import { newId } from "../src/ids.ts";
import { checkedMount } from "../src/machine/drives.ts";
import { openObjectStore, Repository } from "../src/repository/repository.ts";
import { Survey } from "../src/repository/survey.ts";
import { type VolumeDocument, VolumeDocuments } from "../src/repository/volumes.ts";

const cleanup = new AsyncDisposableStack();
const noMinio = whyNoMinio();
let directory: string;
let minio: Minio;
beforeAll(async () => {
  directory = cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-documents-"))).path;
  if (noMinio) return;
  minio = cleanup.use(await Minio.start());
  for (const [name, value] of Object.entries(minio.env)) vi.stubEnv(name, value);
});
afterAll(() => cleanup.disposeAsync());

const name = { team: "default", name: "data" };
const layers = [{ digest: `sha256:${"0".repeat(64)}`, size: 1 }];
const newDocument = (): VolumeDocument => {
  return { ...name, id: newId(), token: "", createdAt: 0, sizeMiB: 128, layers, generation: 0, holders: [] };
};

describe.each([
  { kind: "a directory", skip: undefined, address: () => join(directory, newId()) },
  { kind: `S3${noMinio ? ` (skipped: ${noMinio})` : ""}`, skip: noMinio, address: () => minio.repository(newId()) },
])("volumes' documents in $kind", ({ skip, address }) => {
  const it = test.skipIf(skip);
  async function open() {
    const repository = new Repository(cleanup.use(await openObjectStore(address())), "repository", "server");
    const documents = new VolumeDocuments(repository);
    const document = newDocument();
    expect(await documents.replace(await documents.byName(name), document)).toBe(true);
    return { repository, documents, id: document.id };
  }

  it("lose no change of many at once, and never look absent to a collector", async () => {
    const { repository, documents, id } = await open();
    const hold = async (sandboxId: string): Promise<void> => {
      const version = await documents.byId(id);
      if (!version.document) throw new Error("The volume looked absent.");
      const others = version.document.holders.filter((holder) => holder.sandboxId !== sandboxId);
      const holders = [...others, { sandboxId, server: "", readOnly: true }];
      if (!(await documents.replace(version, { ...version.document, holders }))) await hold(sandboxId);
    };
    const survey = async (): Promise<void> => {
      for (let round = 0; round < 10; round++)
        expect(await new Survey(repository).roots()).toMatchObject([{ kind: "volume" }]);
    };
    const sandboxes = [..."abcdef"];
    await Promise.all([survey(), ...sandboxes.map(hold)]);
    expect((await documents.byId(id)).document?.holders.map(({ sandboxId }) => sandboxId).sort()).toEqual(sandboxes);
  });

  it("refuse a writer that read long ago, also after a deletion and its sweep", async () => {
    const { repository, documents, id } = await open();
    const stale = await documents.byId(id);
    for (let round = 0; round < 3; round++) await documents.replace(await documents.byId(id), stale.document);
    expect(await documents.replace(stale, undefined)).toBe(false);
    expect((await documents.byId(id)).document).toBeDefined();

    expect(await documents.replace(await documents.byId(id), undefined)).toBe(true);
    await documents.sweep(Date.now() + 60_000);
    expect(await documents.replace(stale, stale.document)).toBe(false);
    expect([await repository.objects.list("volumes/"), await repository.objects.list("volume-ids/")]).toEqual([[], []]);
    expect(await documents.replace(await documents.byName(name), newDocument())).toBe(true);
    expect((await documents.byId(id)).document).toBeUndefined();
  });
});

test("a mount's paths are made plain, or refused", () => {
  expect(checkedMount({ path: "//mnt/./a b/", subPath: "/x//y/" })).toEqual({ path: "/mnt/a b", subPath: "x/y" });
  for (const path of ["/devices", "/run/data", "/system"]) expect(checkedMount({ path }).path).toBe(path);
  for (const path of ["", "a", "//", "/./dev", "/run/", "/run/varve/system", "/a/..", "/a\0", "/a".repeat(65)]) {
    expect(() => checkedMount({ path })).toThrow(expect.objectContaining({ code: "BAD_REQUEST" }));
  }
  expect(() => checkedMount({ path: "/a", subPath: "../b" })).toThrow(/subPath/);
});
