import { resolve } from "node:path";
import type { Command } from "commander";
import { integerBetween, parseMebibytes } from "../arguments.ts";
import { Client, type Safety, segment } from "../client.ts";
import { type OutputFlags, printable, printListing, relativeTime, withOutputOptions } from "../listing.ts";
import { formatBytes, printJson } from "../output.ts";
import { Progress } from "../progress.ts";
import { describeSafety, WAIT_HELP, waitUntilPublished } from "../safety.ts";
import { forEachArgument } from "./sandbox.ts";

interface Snapshot {
  readonly snapshotID: string;
  readonly names: readonly string[];
  readonly sandboxID?: string;
  readonly createdAt: string;
  readonly image: string;
  readonly cpuCount: number;
  readonly memoryMB: number;
  readonly memory: boolean;
  readonly safety: Safety;
}

interface FileChange {
  readonly path: string;
  readonly change: "added" | "changed" | "removed";
  readonly type: string;
}

const MARKS = { added: "A", changed: "C", removed: "D" } as const;

/** The server has another working directory. */
function withAbsolutePath(image: string): string {
  return image.replace(
    /^(oci|oci-archive|docker-archive):([^:]+)/,
    (_, transport, path) => `${transport}:${resolve(path)}`,
  );
}

async function create(id: string, flags: { name?: string; diskOnly?: boolean; wait?: boolean }): Promise<void> {
  const client = new Client();
  const path = `/sandboxes/${segment(await client.sandboxId(id))}/snapshots`;
  const { snapshotID } = await client.call<Snapshot>("POST", path, { name: flags.name, memory: !flags.diskOnly });
  console.log(snapshotID);
  if (flags.wait) await waitUntilPublished(() => client.call("GET", `/snapshots/${snapshotID}`));
}

function remove(references: string[]): Promise<void> {
  const client = new Client();
  return forEachArgument(references, (reference) => client.call("DELETE", `/templates/${segment(reference)}`));
}

async function pull(
  image: string,
  flags: { name: string; cpu?: number; memory?: number; diskSize?: number },
): Promise<void> {
  const { name, cpu: cpuCount, memory: memoryMB, diskSize: diskSizeMB } = flags;
  using progress = new Progress();
  const request = { image: withAbsolutePath(image), name, cpuCount, memoryMB, diskSizeMB };
  const template = await new Client().job<Snapshot>("/varve/pull", request, {
    onProgress: ({ label, doneBytes, totalBytes }) => {
      if (doneBytes !== undefined) return progress.update(label, doneBytes, totalBytes);
      progress[Symbol.dispose]();
      console.error(label);
    },
  });
  progress[Symbol.dispose]();
  console.log(template.snapshotID);
}

async function diff(from: string, to: string, flags: { json?: boolean }): Promise<void> {
  const changes: FileChange[] = [];
  const print = ({ change, path, type }: FileChange): void =>
    console.log(`${MARKS[change]} ${printable(path)}${type === "directory" && path !== "/" ? "/" : ""}`);
  const onItem = (item: unknown): unknown =>
    flags.json ? changes.push(item as FileChange) : print(item as FileChange);
  await new Client().job("/varve/diff", { from, to }, { onItem });
  if (flags.json) printJson(changes);
}

export function addSnapshotCommands(program: Command): void {
  const snapshot = program
    .command("snapshot")
    .alias("snap")
    .description("save running sandboxes, to start others from");
  snapshot
    .command("create")
    .description("snapshot a sandbox, which runs on, and print the snapshot's ID")
    .argument("<sandbox>")
    .option("--name <name>", "a name, which moves from any snapshot that has it")
    .option("--disk-only", "keep no memory, so that starting it is a boot")
    .option("--wait", WAIT_HELP)
    .action(create);
  withOutputOptions(snapshot.command("ls"))
    .alias("list")
    .description("list snapshots")
    .option("--sandbox-id <id>", "only this sandbox's")
    .action(async (flags: OutputFlags & { sandboxId?: string }) =>
      printListing(flags, await new Client().list<Snapshot>("/snapshots", { sandboxID: flags.sandboxId }), {
        ID: (item) => item.snapshotID,
        NAMES: (item) => item.names.join(", "),
        SANDBOX: (item) => item.sandboxID ?? "",
        HOLDS: (item) => (item.memory ? "disk, memory" : "disk"),
        CREATED: (item) => relativeTime(item.createdAt),
        "SAFE FROM": (item) => describeSafety(item.safety),
      }),
    );
  snapshot.command("rm").alias("delete").description("delete snapshots").argument("<snapshot...>").action(remove);
  snapshot
    .command("export")
    .description("publish a snapshot's disk as an overlaybd image, and print its digest")
    .argument("<snapshot>")
    .argument("<destination>", "docker://REF, or oci:DIR[:TAG] on the server's machine")
    .action(async (reference: string, destination: string) => {
      const request = { snapshot: reference, destination: withAbsolutePath(destination) };
      console.log((await new Client().job<{ digest: string }>("/varve/export", request)).digest);
    });

  program
    .command("diff")
    .description("list the files added (A), changed (C) and removed (D) between two snapshots or templates")
    .argument("<from>")
    .argument("<to>")
    .option("--json", "print JSON")
    .action(diff);

  program
    .command("pull")
    .description("make a template of an image, and print its ID")
    .argument(
      "<image>",
      "a registry's reference, or oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE on the server's machine",
    )
    .requiredOption("--name <name>", "the template's name")
    .option("--cpu <count>", "CPUs (default: 2, or 1 under emulation)", integerBetween(1, 64))
    .option("--memory <size>", "memory, in MiB or with a unit (default: 1024)", parseMebibytes)
    .option(
      "--disk-size <size>",
      "the least size of its sparse disk, in MiB or with a unit (default: 64GiB)",
      parseMebibytes,
    )
    .action(pull);

  const template = program.command("template").alias("templates").description("list and delete templates");
  withOutputOptions(template.command("ls"))
    .alias("list")
    .description("list templates")
    .action(async (flags: OutputFlags) =>
      printListing(flags, await new Client().list<Snapshot>("/varve/templates"), {
        ID: (item) => item.snapshotID,
        NAMES: (item) => item.names.join(", "),
        IMAGE: (item) => item.image,
        CPUS: (item) => String(item.cpuCount),
        MEMORY: (item) => formatBytes(item.memoryMB * 2 ** 20),
        CREATED: (item) => relativeTime(item.createdAt),
      }),
    );
  template.command("rm").alias("delete").description("delete templates").argument("<template...>").action(remove);
}
