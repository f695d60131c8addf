import { type Command, Option } from "commander";
import {
  forEachArgument,
  integerBetween,
  parseDuration,
  type ShapeFlags,
  withAbsolutePath,
  withShapeOptions,
} from "../arguments.ts";
import { type BuildAddress, followBuild, watchHint } from "../builds.ts";
import { Client, type Snapshot, segment } from "../client.ts";
import { CliError } from "../errors.ts";
import { type OutputFlags, printListing, relativeTime, withOutputOptions } from "../listing.ts";
import { formatBytes } from "../output.ts";
import { Progress } from "../progress.ts";

interface PullFlags extends ShapeFlags {
  readonly name?: string;
  readonly startCmd?: string;
  readonly readyCmd?: string;
  readonly probe?: number;
  readonly detach?: boolean;
  readonly timeout?: number;
}

/** `python` for `docker.io/library/python:3.12`, and `app` for `oci-archive:/tmp/app.tar`. */
export function nameOf(image: string): string {
  const path = image.replace(/^(oci|oci-archive|docker-archive):/, "").replace(/\/+(:[^/]*)?$/, "");
  const leaf = path.slice(path.lastIndexOf("/") + 1).replace(/(\.tar(\.\w+)?)?([:@].*)?$/, "");
  return leaf.toLowerCase().replace(/[^a-z0-9_-]+/g, "-");
}

/** Reads the kernel's table, since an image need have neither bash nor curl. */
function listensOn(port: number): string {
  const hex = port.toString(16).toUpperCase().padStart(4, "0");
  return `grep -qs ':${hex} 0*:0000 0A ' /proc/net/tcp /proc/net/tcp6`;
}

async function pullAsJob(client: Client, request: object): Promise<string> {
  using progress = new Progress();
  const template = await client.job<Snapshot>("/varve/pull", request, {
    onProgress: ({ label, doneBytes, totalBytes }) => {
      if (doneBytes !== undefined) return progress.update(label, doneBytes, totalBytes);
      progress[Symbol.dispose]();
      console.error(label);
    },
  });
  return template.snapshotID;
}

async function pull(source: string, flags: PullFlags): Promise<void> {
  const client = new Client();
  const image = withAbsolutePath(source);
  const { startCmd: startCommand, detach, timeout: timeoutSeconds } = flags;
  const readyCommand = flags.probe ? listensOn(flags.probe) : flags.readyCmd;
  const name = flags.name ?? nameOf(image);
  const template = { name, cpuCount: flags.cpu, memoryMB: flags.memory, diskSizeMB: flags.diskSize };
  if (!flags.name) console.error(`The template will be named "${name}".`);
  // Only a build has a log of its commands, and goes on without its client.
  if (!startCommand && !readyCommand && !detach && timeoutSeconds === undefined) {
    return console.log(await pullAsJob(client, { image, ...template }));
  }
  const build = await client.call<BuildAddress>("POST", "/v3/templates", template);
  const path = `/varve/templates/${segment(build.templateID)}/builds/${segment(build.buildID)}`;
  await client.call("POST", path, { stages: [{ from: { image }, steps: [] }], startCommand, readyCommand });
  if (detach) console.error(watchHint(build));
  else await followBuild(client, build, { timeoutSeconds });
  console.log(build.templateID);
}

async function watch(reference: string, flags: { timeout?: number }): Promise<void> {
  const client = new Client();
  type Template = { templateID: string; builds: { buildID: string }[] };
  const { templateID, builds } = await client.call<Template>("GET", `/templates/${segment(reference)}`);
  if (builds.length === 0) throw new CliError(`"${reference}" has no build to watch.`);
  await followBuild(client, { templateID, buildID: builds[0].buildID }, { timeoutSeconds: flags.timeout });
  console.log(templateID);
}

export function removeSnapshots(references: string[]): Promise<void> {
  const client = new Client();
  return forEachArgument(references, (given) =>
    client.withSnapshot(given, (reference) => client.call("DELETE", `/templates/${segment(reference)}`)),
  );
}

const waitOption = (): Option =>
  new Option("--timeout <duration>", "stop waiting after this long; the build goes on").argParser(parseDuration);

export function addTemplateCommands(program: Command): void {
  const command = program
    .command("pull")
    .description("make a template of an image, and print its ID")
    .argument(
      "<image>",
      "a registry's reference, or oci:DIR[:TAG], oci-archive:FILE or docker-archive:FILE on the server's machine",
    )
    .option("--name <name>", "the template's name (default: the last part of the image's)");
  withShapeOptions(command)
    .option("--start-cmd <command>", "run this first, so that every sandbox begins with it running")
    .option("--ready-cmd <command>", "save the template once this succeeds")
    .addOption(
      new Option("--probe <port>", "save the template once this TCP port listens")
        .argParser(integerBetween(1, 65_535))
        .conflicts("readyCmd"),
    )
    .option("-d, --detach", "do not wait; 'template watch' follows it")
    .addOption(waitOption().conflicts("detach"))
    .action(pull);

  const template = program.command("template").alias("templates").description("list, watch and delete templates");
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
  template
    .command("watch")
    .description("show the log of a template's latest build until it ends")
    .argument("<template>")
    .addOption(waitOption())
    .action(watch);
  template
    .command("rm")
    .alias("delete")
    .description("delete templates")
    .argument("<template...>")
    .action(removeSnapshots);
}
