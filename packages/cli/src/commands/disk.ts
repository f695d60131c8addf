import { existsSync, statSync } from "node:fs";
import { join, resolve } from "node:path";
import type { LayerLocation } from "@varve/oci-lazy";
import type { Attachment, BlockDaemon, FrontEnd } from "@varve/ublk";
import { type Command, Option } from "commander";
import { dataDirectoryOption, parseSize } from "../arguments.ts";
import { CliError } from "../errors.ts";
import { type SourceFlags, withSource, withSourceOptions } from "../image-source.ts";
import { formatBytes, printJson, printTable } from "../output.ts";

/** A server on the same data directory has attachments too, which these commands leave alone. */
const LABEL = "varve disk";
const SHORT_ID_LENGTH = 8;

interface Flags {
  readonly dataDir: string;
  readonly json?: boolean;
}

interface AttachFlags extends Flags, SourceFlags {
  readonly upper?: string;
  readonly size?: number;
  readonly frontEnd?: FrontEnd;
}

export function addDiskCommands(program: Command): void {
  const disk = program.command("disk").description("use images and layers as devices, with no sandbox server");
  const subcommand = (name: string): Command => disk.command(name).addOption(dataDirectoryOption());
  const device = "a device's path, or the start of its ID";

  withSourceOptions(subcommand("attach"))
    .description("attach an image or layers as a device, and print its path")
    .argument("[sources...]", "an image, layer files, or an image and then layer files; bottom first")
    .option("--upper <dir>", "keep writes in this directory (default: read-only)")
    .option("--size <size>", "the device's size (default: that of its layers)", parseSize)
    .addOption(new Option("--front-end <name>", "by default ublk where the kernel has it").choices(["ublk", "fuse"]))
    .option("--json", "print JSON")
    .action(attach);

  subcommand("ls").description("list the attached devices").option("--json", "print JSON").action(list);

  subcommand("snapshot")
    .description("seal what was written into a layer, while the device runs, and print the layer's path")
    .argument("<device>", device)
    .argument("<layer>", "a new file on the upper's file system; the device uses it until it is detached")
    .option("--json", "print JSON")
    .action(snapshot);

  subcommand("upgrade")
    .description("replace the block daemon with this release's; users of its devices see a pause")
    .action(async (flags: Flags) => {
      await using daemon = await connect(flags);
      await daemon.upgrade();
    });

  subcommand("detach").description("flush devices and remove them").argument("<devices...>", device).action(detach);
}

const daemonDirectory = ({ dataDir }: Flags): string => join(dataDir, "block");

async function connect(flags: Flags): Promise<BlockDaemon> {
  const { BlockDaemon } = await import("@varve/ublk");
  return BlockDaemon.start({ directory: daemonDirectory(flags) });
}

async function ownAttachments(daemon: BlockDaemon): Promise<Attachment[]> {
  return (await daemon.list()).filter(({ label }) => label === LABEL);
}

/** Several read-only attachments may have one path, and any of them will do. */
async function find(daemon: BlockDaemon, name: string): Promise<Attachment> {
  const attachments = await ownAttachments(daemon);
  const byPath = attachments.find(({ path }) => path === resolve(name));
  const matches = byPath ? [byPath] : attachments.filter(({ id }) => name !== "" && id.startsWith(name));
  if (matches.length === 1) return matches[0];
  const problem = matches.length === 0 ? `No disk is attached as '${name}'.` : `Several IDs start with '${name}'.`;
  throw new CliError(`${problem} See 'varve disk ls'.`);
}

async function viewOf({ label: _, lowers, ...attachment }: Attachment): Promise<object> {
  const { withoutSecrets } = await import("@varve/oci-lazy");
  return { ...attachment, lowers: lowers.map(withoutSecrets) };
}

/** A mistyped path is reported as a missing file, and never looked up in a registry. */
function namesFile(source: string): boolean {
  return /^[./]/.test(source) || statSync(source, { throwIfNoEntry: false })?.isFile() === true;
}

async function resolveSources(
  sources: string[],
  flags: AttachFlags,
): Promise<{ lowers: LayerLocation[]; trace?: Uint8Array }> {
  const files = sources.map((path) => ({ type: "file", path }) as const);
  if (sources.length === 0 || namesFile(sources[0])) return { lowers: files };
  const { DirectoryLayerStore, prepareImage } = await import("@varve/oci-lazy");
  const store = new DirectoryLayerStore(join(flags.dataDir, "disk-layers"));
  const authfile = flags.authfile && resolve(flags.authfile);
  const certDir = flags.certDir && resolve(flags.certDir);
  const { layers, trace } = await withSource({ ...flags, authfile, certDir }, (options) =>
    prepareImage(sources[0], { ...options, store, diskSize: flags.size }),
  );
  return { lowers: [...layers.map(({ location }) => location), ...files.slice(1)], trace };
}

async function attach(sources: string[], flags: AttachFlags): Promise<void> {
  const { lowers, trace } = await resolveSources(sources, flags);
  const { upper, size, frontEnd } = flags;
  await using daemon = await connect(flags);
  const attachment = await daemon.attach({ kind: "disk", lowers, upper, size, frontEnd, label: LABEL });
  if (flags.json) printJson(await viewOf(attachment));
  else console.log(attachment.path);
  if (trace)
    await daemon.warm({ lowers, trace }).catch((error: Error) => console.error(`varve: no prefetch: ${error.message}`));
}

async function list(flags: Flags): Promise<void> {
  await using daemon = existsSync(daemonDirectory(flags)) ? await connect(flags) : undefined;
  const attachments = daemon ? await ownAttachments(daemon) : [];
  if (flags.json) return printJson(await Promise.all(attachments.map(viewOf)));
  printTable(
    ["ID", "SIZE", "LAYERS", "UPPER", "PATH"],
    attachments.map(({ id, size, lowers, upper, path }) => [
      id.slice(0, SHORT_ID_LENGTH),
      formatBytes(size),
      `${lowers.length}`,
      upper ?? "read-only",
      path,
    ]),
  );
}

async function snapshot(device: string, layer: string, flags: Flags): Promise<void> {
  await using daemon = await connect(flags);
  const { id } = await find(daemon, device);
  const { empty } = await daemon.snapshot(id, { path: layer });
  await daemon.flush(id);
  if (flags.json) printJson({ path: empty ? null : resolve(layer) });
  else if (empty) console.error("varve: nothing was written since the last snapshot, so no layer was made.");
  else console.log(resolve(layer));
}

async function detach(devices: string[], flags: Flags): Promise<void> {
  await using daemon = await connect(flags);
  for (const device of devices) {
    const { id } = await find(daemon, device);
    // A device whose layers are lost cannot be flushed, and must still be removable.
    const flushed = daemon.flush(id);
    await flushed.catch(() => {});
    await daemon.detach(id);
    await flushed;
  }
}
