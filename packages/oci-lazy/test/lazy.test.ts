import { createHash } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Worker } from "node:worker_threads";
import { PutObjectCommand } from "@aws-sdk/client-s3";
import { type ByteSource, Disk } from "@varve/overlaybd";
import { ChunkCache } from "@varve/overlaybd/remote";
import { describe, expect, onTestFinished, test } from "vitest";
import { BUCKET, Minio, whyNoMinio } from "../../../test/support/minio.ts";
import {
  inspectImage,
  type Layer,
  type LayerLocation,
  LayerOpener,
  type LayerStore,
  prepareImage,
  publishImage,
} from "../src/index.ts";
import { failure, GIB, MIB, noise, scratch } from "./support/files.ts";
import { lacks } from "./support/programs.ts";
import { FaultyProxy } from "./support/proxy.ts";
import { startRegistry } from "./support/registry.ts";
import { CountingStore } from "./support/stores.ts";
import { file } from "./support/tar.ts";
import { layoutOf } from "./support/trees.ts";

const BASE = [file("large", noise(8 * MIB))];
/** The superblock, and two places in the file, which lies after the inode tables and the journal. */
const START_READS = [0, 99 * MIB, 102 * MIB];

const locationsOf = (layers: readonly Layer[]): LayerLocation[] => layers.map(({ location }) => location);

async function cachedOpener(options: object = {}): Promise<LayerOpener> {
  const cache = await ChunkCache.open({ directory: scratch()(), limitBytes: 32 * MIB, ...options });
  const opener = new LayerOpener(cache);
  onTestFinished(async () => {
    await opener[Symbol.asyncDispose]();
    await cache[Symbol.asyncDispose]();
  });
  return opener;
}

async function hashOf(device: Pick<ByteSource, "read">, positions: number[], length: number): Promise<string> {
  const [hash, bytes] = [createHash("sha256"), Buffer.alloc(length)];
  for (const position of positions) {
    await device.read(position, length, bytes, 0);
    hash.update(bytes);
  }
  return hash.digest("hex");
}

async function start(opener: LayerOpener, layers: readonly Layer[]): Promise<{ hash: string; trace: Uint8Array }> {
  await using lowers = await opener.openStack(locationsOf(layers));
  await using disk = await Disk.open({ lowers });
  disk.startTrace();
  return { hash: await hashOf(disk, START_READS, 100_000), trace: disk.finishTrace() };
}

async function wholeHash(opener: LayerOpener, layers: readonly Layer[]): Promise<string> {
  await using stack = await opener.openStack(locationsOf(layers));
  return await hashOf(stack, [0, 96 * MIB], 12 * MIB);
}

describe.skipIf(lacks("docker-registry"))("an overlaybd image in a registry", () => {
  async function published() {
    const registry = await startRegistry();
    onTestFinished(async () => void (await registry[Symbol.asyncDispose]()));
    const proxy = await FaultyProxy.start(registry.host);
    const local = await prepareImage(`oci:${await layoutOf(BASE, [file("top")])}`, { store: new CountingStore() });
    const { hash, trace } = await start(new LayerOpener(), local.layers);
    await publishImage({ layers: local.layers, config: { env: ["A=1"] }, trace }, `${registry.host}/app`);
    const store = new CountingStore();
    const image = await prepareImage(`${proxy.host}/app`, { store });
    expect(image).toMatchObject({ virtualSize: 64 * GIB, config: { env: ["A=1"] }, trace });
    expect(store.produced).toBe(0);
    return { proxy, image, hash, whole: await wholeHash(new LayerOpener(), local.layers) };
  }

  test("starts from a few ranges, and from none once its trace is replayed", async () => {
    const { proxy, image, hash } = await published();
    expect((await start(await cachedOpener(), image.layers)).hash).toBe(hash);
    expect(proxy.bytes).toBeGreaterThan(200_000);
    expect(proxy.bytes).toBeLessThan(2 * MIB);

    const opener = await cachedOpener();
    proxy.bytes = 0;
    await opener.warm(locationsOf(image.layers), { trace: image.trace });
    expect(proxy.bytes).toBeLessThan(MIB);
    proxy.handler = ({ response }) => void response.writeHead(404).end();
    expect((await start(opener, image.layers)).hash).toBe(hash);
  });

  test("is read without its registry once it is warm, also on a worker thread", async () => {
    const { proxy, image, whole } = await published();
    const lowers = locationsOf(image.layers);
    await expect((await cachedOpener({ limitBytes: MIB })).warm(lowers)).rejects.toMatchObject(failure("CACHE_LIMIT"));
    const opener = await cachedOpener();
    await opener.warm(lowers);
    proxy.handler = ({ request }) => void request.socket.destroy();
    expect(await wholeHash(opener, image.layers)).toBe(whole);
    const link = opener.link();
    const options = { workerData: { link, location: lowers[0] }, transferList: [link.port] };
    expect(await once(new Worker(join(import.meta.dirname, "support/digest-worker.ts"), options), "message")).toEqual([
      image.layers[0].digest,
    ]);
  });

  test("reads right through resets, errors and damaged chunks, and fails at the deadline in an outage", async () => {
    const { proxy, image, whole, hash } = await published();
    const damaged = new Set<unknown>();
    proxy.handler = ({ request, response, pass }) => {
      const turn = proxy.log.length % 5;
      if (turn === 0) request.socket.resetAndDestroy();
      else if (turn === 2) response.writeHead(502).end();
      else
        pass((body) =>
          body.length > 500_000 && damaged.size === 0 && damaged.add(body) ? body.fill(1, 300_000, 300_009) : body,
        );
    };
    expect([await wholeHash(await cachedOpener(), image.layers), damaged.size]).toEqual([whole, 1]);

    const opener = await cachedOpener({ deadlineMs: 2000 });
    proxy.handler = ({ pass }) => pass();
    await start(opener, image.layers);
    proxy.handler = () => {};
    await expect(wholeHash(opener, image.layers)).rejects.toThrow(/deadline is 2 s/);
    expect((await start(opener, image.layers)).hash).toBe(hash);
  });
});

describe.skipIf(whyNoMinio())("layers in S3", () => {
  test("are converted on top of, read lazily through an outage, and published", async () => {
    await using minio = await Minio.start();
    const { endpoint, credentials } = minio;
    const local = new CountingStore();
    const store: LayerStore = {
      async obtain(key, produce) {
        const { digest, size, location } = await local.obtain(key, produce);
        const Key = `odd prefix+/${digest}`;
        await minio.client.send(
          new PutObjectCommand({ Bucket: BUCKET, Key, Body: readFileSync("path" in location ? location.path : "") }),
        );
        return {
          digest,
          size,
          location: { type: "s3", bucket: BUCKET, key: Key, digest, size, endpoint, credentials },
        };
      },
    };
    const source = `oci:${await layoutOf(BASE, [file("top")])}`;
    const { layers } = await prepareImage(source, { store });
    const expected = await prepareImage(source, { store: new CountingStore() });
    expect(layers.map(({ digest }) => digest)).toEqual(expected.layers.map(({ digest }) => digest));

    await minio.stop();
    const [hash] = await Promise.all([wholeHash(await cachedOpener(), layers), minio.launch()]);
    expect(hash).toBe(await wholeHash(new LayerOpener(), expected.layers));

    const destination = `oci:${scratch()()}`;
    await publishImage({ layers, config: { user: "app" } }, destination);
    expect(await inspectImage(destination)).toMatchObject({
      format: "overlaybd",
      config: { user: "app" },
      layers: { length: 2 },
    });

    await using opener = new LayerOpener();
    const read = async (changes: object): Promise<void> =>
      (await opener.open({ ...layers[0].location, ...changes })).read(0, 1, Buffer.alloc(1), 0);
    await expect(read({ key: "missing" })).rejects.toMatchObject(failure("REMOTE_REFUSED", /NoSuchKey/));
    await expect(read({ size: 5 })).rejects.toMatchObject(failure("REMOTE_REFUSED", /not 5/));
    await expect(read({ credentials: { ...credentials, secretAccessKey: "wrong" } })).rejects.toMatchObject(
      failure("REMOTE_REFUSED", /Signature/),
    );
  });
});
