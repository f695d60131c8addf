import { stat } from "node:fs/promises";
import type { Layer, LayerSource, OutputOptions, WorkOptions, WrittenLayer } from "@varve/overlaybd";
import { type Command, Option } from "commander";
import { collectEach, integerBetween, parseSize } from "../arguments.ts";
import { CliError } from "../errors.ts";
import { interruptible } from "../interruptible.ts";
import { printable } from "../listing.ts";
import { formatBytes, printJson, printTable } from "../output.ts";
import { Progress } from "../progress.ts";

const CHUNK_BYTES = 1024 * 1024;
const FILES_HELP = "layers, bottom first; a writable layer's data file, then its index file; or a config.v1.json";

interface WriteFlags {
  readonly compression: "zstd" | "lz4" | "none";
  readonly level?: number;
  readonly blockSize?: number;
  readonly threads?: number;
  readonly tar?: boolean;
  readonly uuid?: string;
  readonly parentUuid?: string;
  readonly tag?: string;
  readonly force?: boolean;
  readonly json?: boolean;
}

const engine = () => import("@varve/overlaybd");

function isCoded(error: unknown): error is Error & { code: string } {
  return error instanceof Error && "code" in error;
}

async function configuredSources(path: string): Promise<LayerSource[]> {
  const { lowers, upper } = await (await engine()).readImageConfig(path);
  if (lowers.length === 0 && !upper) {
    throw new CliError(`${path} is JSON, but names no layers. Give a layer, or a config.v1.json with "lowers".`);
  }
  const local = lowers.map((lower) => {
    if (typeof lower === "string") return lower;
    throw new CliError(`${path} names ${lower.digest}, which is not on this machine. Download it first.`);
  });
  return upper ? [...local, upper] : local;
}

/** Expands configurations, and pairs each index file with the data file before it. */
async function sourcesOf(files: readonly string[]): Promise<LayerSource[]> {
  const { identifyFile } = await engine();
  const sources: LayerSource[] = [];
  for (const file of files) {
    // Whatever is wrong with the file is reported when it is opened.
    const kind = await identifyFile(file).catch(() => "layer");
    const previous = sources.at(-1);
    if (kind === "config") sources.push(...(await configuredSources(file)));
    else if (kind === "index" && typeof previous === "string") sources.splice(-1, 1, { data: previous, index: file });
    else sources.push(file);
  }
  return sources;
}

const watched = <T>(label: string, work: (options: WorkOptions) => Promise<T>): Promise<T> =>
  interruptible((signal, progress) =>
    work({ signal, onProgress: (done, total) => progress.update(label, done, total) }),
  );

async function describeLayer(layer: Layer) {
  const counts = { extents: 0, dataBytes: 0, zeroedBytes: 0 };
  for (const { length, zeroed } of await layer.extents()) {
    counts.extents++;
    counts[zeroed ? "zeroedBytes" : "dataBytes"] += length;
  }
  const { name: file, kind, size: virtualSize, blobSize: fileSize, tar } = layer;
  const { compression = null, uuid = null, parentUuid = null, userTag = null } = layer;
  return { file, kind, virtualSize, fileSize, ...counts, compression, tar, uuid, parentUuid, userTag };
}

async function info(files: string[], flags: { json?: boolean }): Promise<void> {
  const { Layer } = await engine();
  const layers: Awaited<ReturnType<typeof describeLayer>>[] = [];
  for (const source of await sourcesOf(files)) {
    await using layer = await Layer.open(source);
    layers.push(await describeLayer(layer));
  }
  if (flags.json) return printJson(layers);
  for (const [i, layer] of layers.entries()) {
    const { compression: codec } = layer;
    if (i > 0) console.log();
    printTable(
      ["File", printable(layer.file)],
      [
        ["Kind", `${layer.kind}${layer.tar ? ", in a tar archive" : ""}`],
        ["File size", formatBytes(layer.fileSize)],
        ["Device size", formatBytes(layer.virtualSize)],
        ["Content", `${formatBytes(layer.dataBytes)} of data and ${formatBytes(layer.zeroedBytes)} of zeros`],
        ["Extents", String(layer.extents)],
        [
          "Compression",
          codec
            ? `${codec.algorithm}, ${formatBytes(codec.blockSize)} blocks, ${codec.checksums ? "with" : "no"} checksums`
            : "none",
        ],
        ["UUID", layer.uuid ?? "none"],
        ["Parent", layer.parentUuid ?? "none"],
        ["Tag", printable(layer.userTag ?? "none")],
      ],
    );
  }
}

async function cat(files: string[], flags: { offset: number; length?: number }): Promise<void> {
  if (process.stdout.isTTY) throw new CliError("This would write a disk to the terminal. Redirect the output.");
  await using stack = await (await engine()).Stack.open(await sourcesOf(files));
  const end = flags.length === undefined ? stack.size : flags.offset + flags.length;
  if (flags.offset > stack.size || end > stack.size) {
    throw new CliError(`The device has ${stack.size} bytes. Give an --offset and a --length within them.`);
  }
  using progress = new Progress();
  const buffer = Buffer.allocUnsafeSlow(CHUNK_BYTES);
  for (let position = flags.offset; position < end; position += CHUNK_BYTES) {
    const chunk = buffer.subarray(0, Math.min(CHUNK_BYTES, end - position));
    await stack.read(position, chunk.length, chunk);
    // A failed write ends the process through the stream's error handler.
    await new Promise<void>((resolve) => process.stdout.write(chunk, (error) => error || resolve()));
    progress.update("Reading", position + chunk.length - flags.offset, end - flags.offset);
  }
}

async function verify(files: string[], flags: { json?: boolean }): Promise<void> {
  const { verifyLayer } = await engine();
  const results = [];
  for (const source of await sourcesOf(files)) {
    const file = typeof source === "object" && "data" in source ? String(source.data) : String(source);
    try {
      const verified = await watched(`Verifying ${file}`, (options) => verifyLayer(source, options));
      results.push({ file, ok: true, ...verified });
      const caveat = verified.checksums ? "" : " (its data has no checksums)";
      if (!flags.json) console.log(`${printable(file)}: OK, ${verified.digest}${caveat}`);
    } catch (error) {
      if (!isCoded(error)) throw error;
      results.push({ file, ok: false, code: error.code, message: error.message });
      console.error(`varve: ${error.message}`);
      process.exitCode = 1;
    }
  }
  if (flags.json) printJson(results);
}

async function writeLayer(
  label: string,
  out: string,
  flags: WriteFlags,
  write: (options: OutputOptions & WorkOptions) => Promise<WrittenLayer>,
): Promise<void> {
  const { compression: algorithm, level, blockSize, threads, tar, uuid, parentUuid, tag: userTag } = flags;
  if (!flags.force && (await stat(out).catch(() => undefined))?.size) {
    throw new CliError(`${out} exists already. Name another file, or replace it with --force.`);
  }
  if ((algorithm !== "zstd" && level !== undefined) || (algorithm === "none" && blockSize !== undefined)) {
    throw new CliError(`--compression ${algorithm} takes no ${level ? "--level" : "--block-size"}. Leave it out.`);
  }
  const compression = algorithm !== "none" && { algorithm, level, blockSize, threads };
  const written = await watched(label, (work) => write({ compression, tar, uuid, parentUuid, userTag, ...work }));
  if (flags.json) printJson({ file: out, ...written });
  else console.log(`${out}: ${formatBytes(written.size)}, ${written.digest}`);
}

async function pack(raw: string, out: string, flags: WriteFlags): Promise<void> {
  const { packRawImage } = await engine();
  await writeLayer("Packing", out, flags, (options) => packRawImage(raw, out, options));
}

async function merge(files: string[], flags: WriteFlags & { output?: string; below?: string[] }): Promise<void> {
  const { mergeLayers } = await engine();
  const out = flags.output ?? (files.length > 1 ? files.pop() : undefined);
  if (out === undefined) throw new CliError("Name the file to write, last or with --output.");
  const below = flags.below && (await sourcesOf(flags.below));
  const sources = await sourcesOf(files);
  await writeLayer("Merging", out, flags, (options) => mergeLayers(sources, out, { ...options, below }));
}

function withWriteOptions(command: Command): Command {
  return command
    .addOption(new Option("--compression <name>", "how to compress").choices(["zstd", "lz4", "none"]).default("zstd"))
    .option("--level <n>", "zstd's level (default: 3)", integerBetween(1, 22))
    .option("--block-size <size>", "4, 8, 16 or 32 KiB (default: 4KiB)", parseSize)
    .option("--threads <n>", "threads that compress (default: one for each core)", integerBetween(1, 256))
    .option("--tar", "wrap the layer in a tar archive, as registries expect")
    .option("--uuid <uuid>", "the layer's UUID")
    .option("--parent-uuid <uuid>", "the UUID of the layer below")
    .option("--tag <text>", "a note of up to 256 bytes")
    .option("-f, --force", "replace the output if it exists")
    .option("--json", "print the result as JSON");
}

export function addLayerCommands(program: Command): void {
  const layer = program.command("layer").description("inspect, check and make overlaybd layers");
  layer
    .command("info")
    .description("describe layers")
    .argument("<files...>", FILES_HELP)
    .option("--json", "print JSON")
    .action(info);
  layer
    .command("cat")
    .description("write the bytes of a stack's device to standard output")
    .argument("<files...>", FILES_HELP)
    .option("--offset <size>", "where to start", parseSize, 0)
    .option("--length <size>", "how much to write (default: the rest)", parseSize)
    .action(cat);
  layer
    .command("verify")
    .description("check every structure and checksum of layers")
    .argument("<files...>", FILES_HELP)
    .option("--json", "print JSON")
    .action(verify);
  withWriteOptions(layer.command("pack"))
    .description("make a layer of a raw disk image")
    .argument("<raw>", "the image")
    .argument("<out>", "the layer to write")
    .action(pack);
  withWriteOptions(layer.command("merge"))
    .description("merge adjacent layers into one, or commit a single layer")
    .usage("[options] <files...> <out>")
    .argument("<files...>", FILES_HELP)
    .option("-o, --output <file>", "the layer to write, instead of the last argument")
    .option(
      "--below <file>",
      "a layer under the run, bottom first, to fill gaps if the result is too fragmented",
      collectEach,
    )
    .action(merge);
}
