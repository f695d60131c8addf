import { mkdtempDisposable } from "node:fs/promises";
import { join } from "node:path";
import { convertImage, inspectImage } from "@varve/oci-lazy";
import { BlockDaemon } from "@varve/ublk";
import { run } from "../../packages/oci-lazy/test/support/programs.ts";
import { startRegistry } from "../../packages/oci-lazy/test/support/registry.ts";
import { type BenchContext, elapsedMs } from "../row.ts";
import { realImage } from "./real-image.ts";
import { startSlowLink } from "./slow-link.ts";

export interface LazyStart {
  /** Of the ordinary image's gzip layers. */
  readonly compressedBytes: number;
  start(): Promise<{ ms: number; bytes: number }>;
  pullMs(): Promise<number>;
}

/** Puts the real image in a slow registry twice: as it is, and converted, with the trace of a start of Python. */
export async function prepareLazyStart(context: BenchContext): Promise<LazyStart> {
  const { directory, cleanup, note } = context;
  const layout = `oci:${await realImage(context)}:bench`;
  const registry = cleanup.use(await startRegistry());
  const link = cleanup.use(await startSlowLink(registry.port));
  const copy = (from: string, to: string): Promise<string> =>
    run("skopeo", ["--insecure-policy", "copy", "--src-tls-verify=false", "--dest-tls-verify=false", from, to]);
  const converted = `docker://${registry.host}/lazy`;
  await copy(layout, `docker://${registry.host}/ordinary`);
  await convertImage(layout, converted);
  const { trace } = await startPython(converted, directory, true);
  await convertImage(converted, converted, { trace });
  const sizeOf = async (image: string): Promise<number> =>
    (await inspectImage(image)).layers.reduce((sum, { size }) => sum + size, 0);
  const compressedBytes = await sizeOf(layout);
  note(`the image has ${compressedBytes} bytes as gzip, and ${await sizeOf(converted)} converted`);
  return {
    compressedBytes,
    async start() {
      const before = link.downloadedBytes;
      const { ms } = await startPython(`docker://${link.host}/lazy`, directory, false);
      return { ms, bytes: link.downloadedBytes - before };
    },
    async pullMs() {
      await using scratch = await mkdtempDisposable(join(directory, "pull-"));
      return await elapsedMs(async () => {
        await copy(`docker://${link.host}/ordinary`, `oci:${scratch.path}/layout:bench`);
        await run("umoci", ["unpack", "--image", `${scratch.path}/layout:bench`, `${scratch.path}/bundle`]);
      });
    },
  };
}

/**
 * From the image's name until its Python has run, on a new daemon with an empty cache. The host's kernel stands in for
 * a guest's, and mounts the image, which is the benchmark's own.
 */
async function startPython(
  image: string,
  directory: string,
  record: boolean,
): Promise<{ ms: number; trace?: Uint8Array }> {
  await using cleanup = new AsyncDisposableStack();
  const scratch = cleanup.use(await mkdtempDisposable(join(directory, "start-"))).path;
  const root = cleanup.use(await mkdtempDisposable(join(directory, "root-"))).path;
  const daemon = cleanup.use(await BlockDaemon.start({ directory: scratch }));
  cleanup.defer(() => daemon.shutdown());

  const startedAt = performance.now();
  const { layers, trace } = await inspectImage(image);
  const lowers = layers.flatMap(({ location }) => location ?? []);
  const warming = trace && daemon.warm({ lowers, trace });
  const { id, path, frontEnd } = await daemon.attach({ kind: "disk", lowers });
  if (record) await daemon.startTrace(id);
  await run("mount", [
    "-t",
    "ext4",
    "-o",
    `ro,no_prefetch_block_bitmaps${frontEnd === "fuse" ? ",loop" : ""}`,
    path,
    root,
  ]);
  cleanup.defer(async () => void (await run("umount", [root])));
  await run("chroot", [root, "/usr/bin/python3", "-I", "-c", "pass"]);
  const ms = performance.now() - startedAt;
  await warming;
  return { ms, trace: record ? (await daemon.finishTrace(id)).trace : undefined };
}
