import type { Command } from "commander";
import { withAbsolutePath } from "../arguments.ts";
import { Client, ID_LENGTH, type Snapshot, segment } from "../client.ts";
import { type OutputFlags, printable, printListing, relativeTime, withOutputOptions } from "../listing.ts";
import { printJson } from "../output.ts";
import { describeSafety, WAIT_HELP, waitUntilPublished } from "../safety.ts";
import { addTemplateCommands, removeSnapshots } from "./template.ts";

interface FileChange {
  readonly path: string;
  readonly change: "added" | "changed" | "removed";
  readonly type: string;
}

const MARKS = { added: "A", changed: "C", removed: "D" } as const;

async function create(id: string, flags: { name?: string; diskOnly?: boolean; wait?: boolean }): Promise<void> {
  const client = new Client();
  const path = `/sandboxes/${segment(await client.sandboxId(id))}/snapshots`;
  const { snapshotID } = await client.call<Snapshot>("POST", path, { name: flags.name, memory: !flags.diskOnly });
  console.log(snapshotID);
  if (flags.wait) await waitUntilPublished(() => client.call("GET", `/snapshots/${snapshotID}`));
}

/** A prefix is matched here, since the sandbox may be gone. */
async function listSnapshots(sandbox = ""): Promise<Snapshot[]> {
  const sandboxID = sandbox.length >= ID_LENGTH ? sandbox : undefined;
  const snapshots = await new Client().list<Snapshot>("/snapshots", { sandboxID });
  return snapshots.filter((snapshot) => (snapshot.sandboxID ?? "").startsWith(sandbox));
}

async function diff(from: string, to: string, flags: { json?: boolean }): Promise<void> {
  const changes: FileChange[] = [];
  const print = ({ change, path, type }: FileChange): void =>
    console.log(`${MARKS[change]} ${printable(path)}${type === "directory" && path !== "/" ? "/" : ""}`);
  const onItem = (item: unknown): unknown =>
    flags.json ? changes.push(item as FileChange) : print(item as FileChange);
  const client = new Client();
  await client.job("/varve/diff", { from: await client.snapshotId(from), to: await client.snapshotId(to) }, { onItem });
  if (flags.json) printJson(changes);
}

export function addSnapshotCommands(program: Command): void {
  addTemplateCommands(program);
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
      printListing(flags, await listSnapshots(flags.sandboxId), {
        ID: (item) => item.snapshotID,
        NAMES: (item) => item.names.join(", "),
        SANDBOX: (item) => item.sandboxID ?? "",
        HOLDS: (item) => (item.memory ? "disk, memory" : "disk"),
        CREATED: (item) => relativeTime(item.createdAt),
        "SAFE FROM": (item) => describeSafety(item.safety),
      }),
    );
  snapshot
    .command("rm")
    .alias("delete")
    .description("delete snapshots")
    .argument("<snapshot...>")
    .action(removeSnapshots);
  snapshot
    .command("export")
    .description("publish a snapshot's disk as an overlaybd image, and print its digest")
    .argument("<snapshot>")
    .argument("<destination>", "docker://REF, or oci:DIR[:TAG] on the server's machine")
    .action(async (reference: string, destination: string) => {
      const client = new Client();
      const request = { snapshot: await client.snapshotId(reference), destination: withAbsolutePath(destination) };
      console.log((await client.job<{ digest: string }>("/varve/export", request)).digest);
    });

  program
    .command("diff")
    .description("list the files added (A), changed (C) and removed (D) between two snapshots or templates")
    .argument("<from>")
    .argument("<to>")
    .option("--json", "print JSON")
    .action(diff);
}
