import type { Collection, ExpiryPolicy, Usage } from "@varve/runtime";
import { type Command, InvalidArgumentError } from "commander";
import { parseAge, parseLargeSize } from "../arguments.ts";
import { Client } from "../client.ts";
import { type OutputFlags, wantsJson, withOutputOptions } from "../listing.ts";
import { formatBytes, printJson, printTable } from "../output.ts";

export interface ExpiryFlags {
  readonly expireAfter?: number;
  readonly expireAbove?: number;
}

/** With `standing`, they apply at every collection. Whoever types 0 there means "off", and would lose every template. */
export function withExpiryOptions(command: Command, { standing = false } = {}): Command {
  const limit = (parse: (text: string) => number) => (text: string) => {
    const value = parse(text);
    if (value > 0 || !standing) return value;
    throw new InvalidArgumentError("That would delete every template. To keep them all, leave the setting out.");
  };
  return command
    .option(
      "--expire-after <duration>",
      "delete templates and converted images unused for this long, such as 30d",
      limit(parseAge),
    )
    .option(
      "--expire-above <size>",
      "delete the least recently used of them while the repository is larger than this",
      limit(parseLargeSize),
    );
}

export function expiryOf({ expireAfter, expireAbove }: ExpiryFlags): ExpiryPolicy | undefined {
  if (expireAfter === undefined && expireAbove === undefined) return undefined;
  return { unusedForMs: expireAfter === undefined ? undefined : 1000 * expireAfter, totalBytes: expireAbove };
}

async function collect(flags: ExpiryFlags & { dryRun?: boolean; json?: boolean }): Promise<void> {
  const result = await new Client().job<Collection>("/varve/gc", { dryRun: flags.dryRun, expiry: expiryOf(flags) });
  if (flags.json) return printJson(result);
  const [expire, free] = flags.dryRun ? ["Would expire", "Would free"] : ["Expired", "Freed"];
  for (const name of result.expiredTemplates) console.log(`${expire} the template ${name}`);
  if (result.expiredImageLayers > 0) console.log(`${expire} ${result.expiredImageLayers} converted image layers`);
  const repository = `${formatBytes(result.repositoryBytes)} in ${result.repositoryBlobs} blobs of the repository`;
  console.log(`${free} ${repository}, and ${formatBytes(result.localBytes)} of local files`);
}

async function showUsage(flags: OutputFlags): Promise<void> {
  const usage = await new Client().job<Usage>("/varve/df", {});
  if (wantsJson(flags)) return printJson(usage);
  const { repository, local } = usage;
  const { image, template, snapshot, volume, paused, running, garbage } = repository.byKind;
  const row = (label: string, bytes: number, count?: number): string[] => [
    label,
    count?.toString() ?? "",
    formatBytes(bytes),
  ];
  console.log(`Repository: ${repository.location}`);
  printTable(
    ["WHAT", "COUNT", "SIZE"],
    [
      row("Converted image layers", image.bytes, image.count),
      row("Templates", template.bytes, template.count),
      row("Snapshots", snapshot.bytes, snapshot.count),
      row("Volumes", volume.bytes, volume.count),
      row("Paused sandboxes", paused.bytes, paused.count),
      row("Held for running sandboxes", running.bytes),
      row("Garbage", garbage.bytes),
      row("Repository total", repository.totalBytes),
      row("Local: not yet published", local.unpublishedBytes),
      row("Local: copies of published layers", local.copyBytes),
      row("Local: cache of remote layers", local.cacheBytes),
    ],
  );
}

export function addStorageCommands(program: Command): void {
  withExpiryOptions(program.command("gc"))
    .description("free the layers that nothing refers to")
    .option("--dry-run", "only say what would be freed")
    .option("--json", "print JSON")
    .action(collect);
  withOutputOptions(program.command("df")).description("show what takes up storage").action(showUsage);
}
