import { createHash } from "node:crypto";
import { readdirSync, readFileSync, rmSync, statSync, truncateSync, utimesSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { gzipSync, zstdCompressSync } from "node:zlib";
import { encodeTrace, Layer } from "@varve/overlaybd";
import { describe, expect, test } from "vitest";
import {
  convertImage,
  exportImage,
  inspectImage,
  type PrepareOptions,
  prepareImage,
  writeOciLayout,
} from "../src/index.ts";
import { failure, GIB, Layout, MIB, noise, scratch } from "./support/files.ts";
import { CountingStore } from "./support/stores.ts";
import { directory, type Entry, file, hardlink, symlink, tar } from "./support/tar.ts";
import { layoutOf } from "./support/trees.ts";

const OVERLAYBD = "containerd.io/snapshot/overlaybd/";
const BASE = tar([file("bin/sh", noise(300_000)), ...Array.from({ length: 300 }, (_, index) => file(`etc/${index}`))]);
const TOP = tar([file("app/main"), file("etc/.wh.7", "")]);

async function digestsOf(layout: string, options: Partial<PrepareOptions> = {}): Promise<string[]> {
  const { layers } = await prepareImage(`oci:${layout}`, { store: new CountingStore(), ...options });
  return layers.map(({ digest }) => digest);
}

function filesWithContent(root: string): string[] {
  const names = readdirSync(root, { recursive: true, withFileTypes: true }).filter((entry) => entry.isFile());
  return names.map(({ parentPath, name }) => join(parentPath, name)).filter((path) => statSync(path).size > 0);
}

describe("conversion", () => {
  test("gives the same digests every time, however the layers are compressed or labelled", async () => {
    const skippable = Buffer.from("502a4d1803000000010203", "hex");
    const halves = (bytes: Buffer): Buffer[] => [bytes.subarray(0, 777), bytes.subarray(777)];
    const encodings = [
      (bytes: Buffer) => Buffer.concat(halves(bytes).map((half) => gzipSync(half))),
      (bytes: Buffer) => Buffer.concat(halves(bytes).flatMap((half) => [skippable, zstdCompressSync(half), skippable])),
    ];
    const expected = await digestsOf(await layoutOf(BASE, TOP));
    for (const encode of encodings) {
      const layout = new Layout(await layoutOf(encode(BASE), encode(TOP)));
      layout.editManifest(({ layers }) => {
        for (const layer of layers) layer.mediaType = "application/vnd.oci.image.layer.v1.tar";
      });
      expect(await digestsOf(layout.directory)).toEqual(expected);
    }
  });

  test("leaves nothing of its own memory in directory indexes, extent trees or attributes", async () => {
    const striped = Buffer.alloc(4 * MIB).map((_, at) => Number(at % 8192 === 0));
    const layer = (prefix: string): Entry[] => [
      ...Array.from({ length: 3000 }, (_, at) => file(`${at % 20}/${prefix}${at}${"n".repeat(at % 200)}`, "")),
      { ...file(prefix, Buffer.from(striped)), pax: { "SCHILY.xattr.user.a": "v".repeat(1001) } },
    ];
    const layout = await layoutOf(layer("a"), layer("b"));
    expect(await digestsOf(layout)).toEqual(await digestsOf(layout));
  });

  test("converts a base once for all of its images and disk sizes, also when they come at once", async () => {
    const store = new CountingStore();
    const layouts = await Promise.all([1, 2, 3].map((index) => layoutOf(BASE, [file(`app-${index}`)])));
    const stacks = await Promise.all(layouts.map((layout) => digestsOf(layout, { store })));
    expect([store.produced, new Set(stacks.flat()).size]).toEqual([4, 4]);
    expect(await digestsOf(layouts[0], { store })).toEqual(stacks[0]);
    const large = await prepareImage(`oci:${layouts[0]}`, { store, diskSize: 100 * GIB });
    expect([store.produced, large.virtualSize, large.layers[0].digest]).toEqual([5, 100 * GIB, stacks[0][0]]);
    // A layer holds what changed, not the file system's tables again.
    expect(statSync(new Layout(store.directory).path({ digest: stacks[0][1] })).size).toBeLessThan(8192);
  });

  test("makes a layer again once its blob is trimmed away", async () => {
    const store = new CountingStore();
    const layout = await layoutOf(BASE, TOP);
    const digests = await digestsOf(layout, { store });
    for (const path of filesWithContent(store.directory)) utimesSync(path, 0, 0);
    await digestsOf(await layoutOf(BASE), { store });
    await store.trim(0);
    expect(readdirSync(join(store.directory, "blobs/sha256"))).toEqual([digests[0].slice(7)]);
    expect([await digestsOf(layout, { store }), store.produced]).toEqual([digests, 3]);
  });

  test("writes a standard overlaybd image, and keeps the config", async () => {
    const path = scratch();
    const config = { env: ["A=1"], user: "app", workingDir: "/app", entrypoint: ["/bin/sh"], cmd: ["-l"] };
    await writeOciLayout(path("source"), { layers: [[BASE], [TOP]], config });
    new Layout(path("source")).editConfig({ author: "someone", history: [{}, { empty_layer: true }, {}] });
    const { digest } = await convertImage(`oci:${path("source")}`, `oci:${path("result")}:v1`);

    const result = new Layout(path("result"));
    expect(result.entries).toMatchObject([{ digest, annotations: { "org.opencontainers.image.ref.name": "v1" } }]);
    const { layers, config: configDescriptor } = result.manifest;
    expect(layers).toEqual(
      layers.map(({ digest }) => ({
        mediaType: "application/vnd.oci.image.layer.v1.tar",
        digest: `sha256:${createHash("sha256")
          .update(readFileSync(result.path({ digest })))
          .digest("hex")}`,
        size: statSync(result.path({ digest })).size,
        annotations: {
          [`${OVERLAYBD}blob-digest`]: digest,
          [`${OVERLAYBD}blob-size`]: String(statSync(result.path({ digest })).size),
          [`${OVERLAYBD}version`]: "0.1.0",
          ...(statSync(result.path({ digest })).size > 65_536 && {
            "dev.varve.chunk-digests": expect.stringMatching(/^v1\.[0-9a-f]{64}\./),
          }),
        },
      })),
    );
    expect(result.json(configDescriptor)).toMatchObject({
      author: "someone",
      history: [{}, { empty_layer: true }, {}],
      rootfs: { type: "layers", diff_ids: layers.map(({ digest }) => digest) },
    });
    await using top = await Layer.open(result.path(layers[1]));
    const baseChainId = createHash("sha256").update(BASE).digest("hex");
    expect([top.tar, top.parentUuid?.replaceAll("-", "").toLowerCase()]).toEqual([true, baseChainId.slice(0, 32)]);
    const prepared = await prepareImage(`oci:${path("result")}`, { store: new CountingStore() });
    expect(prepared).toMatchObject({
      digest,
      config,
      virtualSize: 64 * GIB,
      layers: layers.map(({ digest }) => ({ digest })),
    });
  });

  test("adds tags to one layout from several conversions at once", async () => {
    const [source, result] = [await layoutOf(TOP), scratch()()];
    await Promise.all(["a", "b", "c", "a"].map((tag) => convertImage(`oci:${source}`, `oci:${result}:${tag}`)));
    const tags = new Layout(result).entries.flatMap(({ annotations }) => Object.values(annotations ?? {}));
    expect(tags.sort()).toEqual(["a", "b", "c"]);
  });

  test("stores a trace as an acceleration layer, and replaces it", async () => {
    const image = `oci:${scratch()()}:t`;
    await convertImage(`oci:${await layoutOf(BASE, TOP)}`, image);
    for (const offset of [4096, 8192]) {
      const trace = encodeTrace([{ layer: 1, offset, length: 512 }]);
      await convertImage(image, image, { trace });
      expect(await inspectImage(image)).toMatchObject({ trace, layers: { length: 2 } });
    }
    const { layers } = new Layout(image.split(":")[1]).manifest;
    expect(layers.map(({ annotations }) => annotations?.[`${OVERLAYBD}acceleration-layer`])).toEqual([
      undefined,
      undefined,
      "yes",
    ]);
    const foreign = encodeTrace([{ layer: 2, offset: 0, length: 512 }]);
    await expect(convertImage(image, image, { trace: foreign })).rejects.toMatchObject(
      failure("IMAGE_INVALID", /another image/),
    );
  });

  test("refuses a disk size for an image that is converted already", async () => {
    const path = scratch();
    const image = `oci:${path("image")}`;
    await convertImage(`oci:${await layoutOf(TOP)}`, image);
    const refusal = failure("IMAGE_UNSUPPORTED", /size is fixed/);
    await expect(convertImage(image, image, { diskSize: GIB })).rejects.toMatchObject(refusal);
    await expect(exportImage(image, path("disk.raw"), { diskSize: GIB })).rejects.toMatchObject(refusal);
  });

  test("stops on a signal, and leaves nothing", async () => {
    const store = new CountingStore();
    const stopping = new AbortController();
    const options = { store, signal: stopping.signal, onProgress: () => stopping.abort(new Error("enough")) };
    await expect(prepareImage(`oci:${await layoutOf([file("a", noise(4 * MIB))])}`, options)).rejects.toThrow("enough");
    expect(filesWithContent(store.directory)).toEqual([]);
  });
});

describe("a bad layer", () => {
  const sparse = (map: string): Entry => ({
    ...file("s", "12345"),
    pax: { "GNU.sparse.size": "100", "GNU.sparse.map": map },
  });

  test.each<[string, Entry[] | Buffer, string, RegExp]>([
    ["is no tar", noise(5000), "INVALID", /no header at byte 0/],
    ["is cut inside a file", tar([file("a", noise(5000))]).subarray(0, 3000), "INVALID", /"a".*cut short/],
    ["links to nothing", [hardlink("a", "b")], "INVALID", /"a".*hard link to "b"/],
    ["links to a directory", [directory("d"), hardlink("d/a", "d")], "INVALID", /hard link/],
    ["has a loop of links", [symlink("a", "b"), symlink("b", "a"), file("a/c")], "LIMIT", /40 symbolic links/],
    ["has a long name", [file("n".repeat(256))], "LIMIT", /255 bytes/],
    ["has a long path", [file("n/".repeat(2049))], "LIMIT", /4095 bytes/],
    ["replaces the root", [file(".")], "INVALID", /root/],
    ["has a huge owner", [{ ...file("a"), pax: { uid: "4294967296" } }], "INVALID", /32 bits/],
    [
      "has huge attributes",
      [{ ...file("a"), pax: { "SCHILY.xattr.user.a": "v".repeat(5000) } }],
      "LIMIT",
      /attributes/,
    ],
    ["has a huge header", [{ ...file("a"), pax: { comment: "v".repeat(MIB) } }], "LIMIT", /tar header/],
    ["has overlapping regions", [sparse("10,3,11,2")], "INVALID", /map of holes/],
    ["promises a terabyte", [{ ...file("a"), pax: { size: String(2 ** 40) } }], "LIMIT", /expands past the limit/],
    ["steers the terminal", [hardlink("\x1b[2J", "b")], "INVALID", /"\\u001b\[2J"/],
  ])("that %s is named", async (_, layer, code, message) => {
    const store = new CountingStore();
    const error = await digestsOf(await layoutOf(layer), { store }).catch((error) => error);
    expect(error).toMatchObject(failure(`IMAGE_${code}`, message));
    expect(error.message).toMatch(/layer 1 of 1 of oci:/);
    expect(filesWithContent(store.directory)).toEqual([]);
  });

  test("that expands past the limit is refused, even after the archive's end", async () => {
    const layout = await layoutOf(gzipSync(Buffer.concat([TOP, Buffer.alloc(8 * MIB)])));
    await expect(digestsOf(layout, { layerSizeMax: MIB })).rejects.toMatchObject(
      failure("IMAGE_LIMIT", /1048576 bytes/),
    );
  });

  test.each<[string, (path: string) => void, object]>([
    [
      "flipped",
      (path) => writeFileSync(path, readFileSync(path).fill(7, 20, 30)),
      failure("IMAGE_DIGEST_MISMATCH", /damaged/),
    ],
    ["cut", (path) => truncateSync(path, 1000), failure("IMAGE_DIGEST_MISMATCH", /cut short/)],
    ["missing", (path) => rmSync(path), failure("IMAGE_INVALID", /missing/)],
  ])("whose blob is %s leaves nothing that a retry would trust", async (_, damage, error) => {
    for (const encode of [gzipSync, zstdCompressSync, Buffer.from<Buffer>]) {
      const path = scratch();
      const layout = new Layout(await layoutOf(encode(BASE)));
      const blob = layout.path(layout.manifest.layers[0]);
      damage(blob);
      await expect(convertImage(`oci:${layout.directory}`, `oci:${path("out")}`)).rejects.toMatchObject(error);
      expect(filesWithContent(path())).toEqual([]);
      writeFileSync(blob, encode(BASE));
      await convertImage(`oci:${layout.directory}`, `oci:${path("out")}`);
    }
  });

  test("cannot take the place of another by claiming its diff ID", async () => {
    const store = new CountingStore();
    const [honest, liar] = [new Layout(await layoutOf(BASE)), new Layout(await layoutOf(TOP))];
    liar.editConfig({ rootfs: honest.json<{ rootfs: object }>(honest.manifest.config).rootfs });
    await expect(digestsOf(liar.directory, { store })).rejects.toMatchObject(
      failure("IMAGE_DIGEST_MISMATCH", /unpacks to/),
    );
    expect(await digestsOf(honest.directory, { store })).toEqual(await digestsOf(honest.directory));
  });

  test("in an overlaybd image fails an export, which leaves the old output", async () => {
    const path = scratch();
    await convertImage(`oci:${await layoutOf(BASE)}`, `oci:${path("image")}`);
    const layout = new Layout(path("image"));
    const blob = layout.path(layout.manifest.layers[0]);
    writeFileSync(blob, readFileSync(blob).fill(7, 50_000, 50_010));
    writeFileSync(path("disk.raw"), "old");
    await expect(exportImage(`oci:${path("image")}`, path("disk.raw"))).rejects.toMatchObject(
      failure("IMAGE_DIGEST_MISMATCH"),
    );
    expect([readdirSync(path()).sort(), readFileSync(path("disk.raw"), "utf8")]).toEqual([
      ["disk.raw", "image"],
      "old",
    ]);
    await expect(exportImage(`oci:${path("image")}`, path())).rejects.toMatchObject(
      failure("IMAGE_LOCAL", /regular file/),
    );
  });
});
