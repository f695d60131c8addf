import { readFile } from "node:fs/promises";
import { homedir } from "node:os";
import { join } from "node:path";
import type { ImageDescription } from "@varve/oci-lazy";
import type { Command } from "commander";
import { dataDirectoryOption, parseLargeSize, parseSize } from "../arguments.ts";
import { CliError } from "../errors.ts";
import { registryAccessOf, type SourceFlags, withSource, withSourceOptions } from "../image-source.ts";
import { printable } from "../listing.ts";
import { formatBytes, printJson, printTable } from "../output.ts";
import { Progress } from "../progress.ts";

const CONVERSION_CACHE_BYTES = 20 * 2 ** 30;

interface ConversionFlags extends SourceFlags {
  readonly diskSize?: number;
  readonly maxLayerSize?: number;
  readonly cacheDir?: string;
}

export function addImageCommands(program: Command): void {
  const image = program.command("image").description("convert, inspect, export and prefetch container images");
  const sources = "docker://REF, oci:DIR[:TAG], oci-archive:FILE, docker-archive:FILE, or a name such as debian:12";

  withConversionOptions(image.command("convert"))
    .description("convert an image to an overlaybd image, which starts without a pull")
    .argument("<source>", sources)
    .argument("<destination>", "docker://REF or oci:DIR[:TAG]")
    .option("--dest-creds <user:password>", "the login for the destination")
    .option("--trace <file>", "store this prefetch trace with the image")
    .option("--json", "print JSON")
    .action(convert);

  withSourceOptions(image.command("inspect"))
    .description("show an image's format, layers and config")
    .argument("<image>", sources)
    .option("--json", "print JSON")
    .action(inspect);

  withConversionOptions(image.command("export"))
    .description("write an image's disk as a sparse ext4 file")
    .argument("<image>", sources)
    .argument("<output>", "the file to write")
    .action(exportDisk);

  withSourceOptions(image.command("warm"))
    .description("fetch an overlaybd image from its registry into this node's cache")
    .argument("<image>", "docker://REF")
    .addOption(dataDirectoryOption())
    .option("--cache-size <size>", "change the limit of the cache (default: as it was, or 20GiB)", parseLargeSize)
    .option("--trace-only", "fetch only what the image's prefetch trace lists")
    .action(warm);
}

function withConversionOptions(command: Command): Command {
  return withSourceOptions(command)
    .option("--disk-size <size>", "the least size of the file system (default: 64GiB)", parseSize)
    .option("--max-layer-size <size>", "refuse a layer that expands past this (default: 128GiB)", parseSize)
    .option("--cache-dir <dir>", "where to keep converted layers for later conversions");
}

async function convert(
  source: string,
  destination: string,
  flags: ConversionFlags & { destCreds?: string; trace?: string },
): Promise<void> {
  const { convertImage, DirectoryLayerStore, parseImageReference } = await import("@varve/oci-lazy");
  const ownCache = join(process.env.XDG_CACHE_HOME || join(homedir(), ".cache"), "varve", "layers");
  const usesOwnCache = !flags.cacheDir && parseImageReference(destination).transport === "docker";
  const directory = usesOwnCache ? ownCache : flags.cacheDir;
  const store = directory ? new DirectoryLayerStore(directory) : undefined;
  const trace = flags.trace === undefined ? undefined : await readFile(flags.trace);
  const { digest } = await withSource(flags, (options) =>
    convertImage(source, destination, {
      ...options,
      destinationAccess: registryAccessOf({ ...flags, creds: flags.destCreds, mirror: [] }),
      diskSize: flags.diskSize,
      layerSizeMax: flags.maxLayerSize,
      store,
      trace,
    }),
  );
  if (usesOwnCache) await store?.trim(CONVERSION_CACHE_BYTES);
  if (flags.json) printJson({ digest });
  else console.log(digest);
}

async function inspect(source: string, flags: SourceFlags): Promise<void> {
  const { inspectImage } = await import("@varve/oci-lazy");
  const { trace, layers, ...image } = await withSource(flags, (options) => inspectImage(source, options));
  const listed = layers.map(({ digest, size }) => ({ digest, size }));
  if (flags.json)
    return printJson({ ...image, size: totalSize(layers), layers: listed, hasTrace: trace !== undefined });
  const { env, user, workingDir, entrypoint, cmd } = image.config;
  const fields = [
    ["Name", image.name],
    ["Digest", image.digest],
    ["Format", image.format],
    ["Platform", image.platform],
    ["Size", formatBytes(totalSize(layers))],
    ["Trace", trace ? "yes" : "no"],
    ["User", user],
    ["Workdir", workingDir],
    ["Entrypoint", entrypoint.length > 0 ? JSON.stringify(entrypoint) : ""],
    ["Cmd", cmd.length > 0 ? JSON.stringify(cmd) : ""],
    ...env.map((variable) => ["Env", variable]),
  ];
  for (const [name, value] of fields) if (value) console.log(name.padEnd(12) + printable(value));
  console.log();
  printTable(
    ["LAYER", "SIZE"],
    listed.map(({ digest, size }) => [digest, formatBytes(size)]),
  );
}

async function exportDisk(source: string, output: string, flags: ConversionFlags): Promise<void> {
  const { DirectoryLayerStore, exportImage } = await import("@varve/oci-lazy");
  const store = flags.cacheDir ? new DirectoryLayerStore(flags.cacheDir) : undefined;
  const settings = { store, diskSize: flags.diskSize, layerSizeMax: flags.maxLayerSize };
  await withSource(flags, (options) => exportImage(source, output, { ...options, ...settings }));
}

async function warm(
  source: string,
  flags: SourceFlags & { dataDir: string; cacheSize?: number; traceOnly?: boolean },
): Promise<void> {
  const { inspectImage } = await import("@varve/oci-lazy");
  const { name, format, layers, trace } = await withSource(flags, (options) => inspectImage(source, options));
  const lowers = layers.flatMap(({ location }) => (location ? [location] : []));
  if (format !== "overlaybd" || lowers.length === 0) {
    const message = `${name} is not an overlaybd image in a registry. Make one with 'varve image convert', and warm that.`;
    throw new CliError(message);
  }
  if (flags.traceOnly && !trace) throw new CliError(`${name} has no trace. Leave out --trace-only.`);
  const { BlockDaemon } = await import("@varve/ublk");
  await using daemon = await BlockDaemon.start({
    directory: join(flags.dataDir, "block"),
    cacheBytes: flags.cacheSize,
  });
  const before = (await daemon.statistics()).cache.usedBytes;
  using progress = new Progress();
  using _ticker = setInterval(async () => {
    const statistics = await daemon.statistics().catch(() => undefined);
    if (statistics) progress.update("Added to the cache", Math.max(0, statistics.cache.usedBytes - before));
  }, 500);
  await daemon.warm({ lowers, trace: flags.traceOnly ? trace : undefined });
  progress[Symbol.dispose]();
  const { usedBytes, limitBytes } = (await daemon.statistics()).cache;
  console.log(`${name} is warm. The cache holds ${formatBytes(usedBytes)} of ${formatBytes(limitBytes)}.`);
}

function totalSize(layers: ImageDescription["layers"]): number {
  return layers.reduce((sum, { size }) => sum + size, 0);
}
