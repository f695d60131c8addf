import type { Command } from "commander";
import { parseMebibytes } from "../arguments.ts";
import { Client, segment } from "../client.ts";
import { CliError } from "../errors.ts";
import { type OutputFlags, printListing, relativeTime, withOutputOptions } from "../listing.ts";
import { formatBytes, printJson } from "../output.ts";

interface Volume {
  readonly volumeID: string;
  readonly name: string;
  readonly team: string;
  readonly createdAt: string;
  readonly sizeMB: number;
  readonly storedBytes: number;
  readonly sandboxes: readonly { readonly sandboxID: string; readonly readOnly: boolean }[];
}

/** An admin sees every team's volumes, among which a name may occur more than once. */
function idOf(volumes: readonly Volume[], reference: string): string {
  const named = volumes.filter(({ name, team }) => reference === name || reference === `${team}/${name}`);
  const matches =
    named.length > 0
      ? named
      : volumes.filter(({ volumeID }) => reference.length >= 4 && volumeID.startsWith(reference));
  if (matches.length === 1) return matches[0].volumeID;
  if (matches.length === 0) throw new CliError(`The volume "${reference}" was not found. See 'varve volume ls'.`);
  const [first, second] = matches.map(({ team, name }) => `${team}/${name}`);
  throw new CliError(`"${reference}" could be ${first} or ${second}. Give one of those.`);
}

async function create(name: string, flags: { size?: number; json?: boolean }): Promise<void> {
  const volume = await new Client().call<Volume>("POST", "/volumes", { name, sizeMB: flags.size });
  if (flags.json) printJson(volume);
  else console.log(volume.volumeID);
}

function usersOf({ sandboxes }: Volume): string {
  if (sandboxes.length > 1) return `${sandboxes.length} readers`;
  return sandboxes.map(({ sandboxID, readOnly }) => (readOnly ? `${sandboxID} (read-only)` : sandboxID)).join();
}

async function list(flags: OutputFlags): Promise<void> {
  const volumes = await new Client().call<Volume[]>("GET", "/volumes");
  const hasTeams = new Set(volumes.map(({ team }) => team)).size > 1;
  printListing(flags, volumes, {
    ID: (volume) => volume.volumeID,
    NAME: ({ team, name }) => (hasTeams ? `${team}/${name}` : name),
    SIZE: (volume) => formatBytes(volume.sizeMB * 2 ** 20),
    STORED: (volume) => formatBytes(volume.storedBytes),
    CREATED: (volume) => relativeTime(volume.createdAt),
    "MOUNTED BY": usersOf,
  });
}

async function forEachVolume(references: readonly string[], method: string, suffix = ""): Promise<void> {
  const client = new Client();
  const volumes = await client.call<Volume[]>("GET", "/volumes");
  const ids = new Set(references.map((reference) => idOf(volumes, reference)));
  for (const id of ids) await client.call(method, `/volumes/${id}${suffix}`);
}

async function mount(
  sandbox: string,
  name: string,
  path: string,
  flags: { subPath?: string; readOnly?: boolean },
): Promise<void> {
  const client = new Client();
  await client.call("POST", `/sandboxes/${segment(await client.sandboxId(sandbox))}/volumes`, { name, path, ...flags });
}

async function unmount(sandbox: string, path: string, { force = false }: { force?: boolean }): Promise<void> {
  const client = new Client();
  const query = new URLSearchParams({ path, force: `${force}` });
  await client.call("DELETE", `/sandboxes/${segment(await client.sandboxId(sandbox))}/volumes?${query}`);
}

export function addVolumeCommands(program: Command): void {
  const volume = program.command("volume").alias("volumes").description("keep files beyond a sandbox");
  volume
    .command("create")
    .description("make an empty volume, and print its ID")
    .argument("<name>")
    .option("--size <size>", "the most that it can hold, in MiB or with a unit (default: 64GiB)", parseMebibytes)
    .option("--json", "print JSON, with the volume's token")
    .action(create);
  withOutputOptions(volume.command("ls").alias("list")).description("list volumes").action(list);
  volume
    .command("rm")
    .alias("delete")
    .description("delete volumes and their files")
    .argument("<volume...>", "names, or IDs or their unique starts")
    .action((references: string[]) => forEachVolume(references, "DELETE"));
  volume
    .command("mount")
    .description("mount a volume or a shared workspace in a running sandbox")
    .argument("<sandbox>")
    .argument("<volume>", "its name")
    .argument("<path>", "where it shows in the sandbox")
    .option("--sub-path <directory>", "show only this directory of it")
    .option("--read-only", "as one of many readers")
    .action(mount);
  volume
    .command("unmount")
    .alias("umount")
    .description("unmount what is at a path in a running sandbox")
    .argument("<sandbox>")
    .argument("<path>")
    .option("--force", "also if it is in use; what uses it gets I/O errors")
    .action(unmount);
  volume
    .command("release")
    .description("take volumes from other servers that are gone for good; what those had not published is lost")
    .argument("<volume...>")
    .action((references: string[]) => forEachVolume(references, "POST", "/release"));
}
