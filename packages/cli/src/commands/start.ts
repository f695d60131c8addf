import { type Command, InvalidArgumentError, Option } from "commander";
import {
  collectList,
  collectPair,
  integerBetween,
  type ShapeFlags,
  timeoutOption,
  withAbsolutePath,
  withShapeOptions,
} from "../arguments.ts";
import { Client, type SandboxConnection } from "../client.ts";
import { CliError } from "../errors.ts";
import { printJson } from "../output.ts";

const EVERYWHERE = "0.0.0.0/0";

interface VolumeMount {
  readonly name: string;
  readonly path: string;
  readonly readOnly?: boolean;
}

interface Drive {
  readonly driveID: string;
  readonly source: { readonly image: string };
  readonly mountPath: string;
  readonly readOnly: boolean;
}

interface StartFlags extends ShapeFlags {
  readonly detach?: boolean;
  readonly json?: boolean;
  readonly timeout: number;
  readonly env?: Record<string, string>;
  readonly metadata?: Record<string, string>;
  readonly onTimeout: "kill" | "pause" | "pause-disk";
  readonly onNodeLoss?: "lose" | "restore";
  readonly autoResume?: boolean;
  readonly volume?: VolumeMount[];
  readonly cold?: boolean;
  readonly drive?: Drive[];
  readonly internet: boolean;
  readonly allowOut?: string[];
  readonly denyOut?: string[];
  readonly private?: boolean;
  readonly httpsPort?: number[];
  readonly maskRequestHost?: string;
}

function collectVolume(text: string, earlier: VolumeMount[] = []): VolumeMount[] {
  const [, name, path, mode] = /^([\w-]+):(\/.*?)(?::(ro|rw))?$/.exec(text) ?? [];
  if (!name)
    throw new InvalidArgumentError("Give a volume's name and a path, such as data:/mnt/data or data:/data:ro.");
  return [...earlier, { name, path, readOnly: mode === "ro" || undefined }];
}

function collectDrive(text: string, earlier: Drive[] = []): Drive[] {
  const [, image, mountPath, mode] = /^(.+):(\/[^:]*)(?::(ro|rw))?$/.exec(text) ?? [];
  if (!image) throw new InvalidArgumentError("Give an image and a path, such as node:22:/mnt/node.");
  const source = { image: withAbsolutePath(image) };
  return [...earlier, { driveID: `drive${earlier.length + 1}`, source, mountPath, readOnly: mode !== "rw" }];
}

function collectPorts(text: string, earlier: number[] = []): number[] {
  return [...earlier, ...collectList(text).map(integerBetween(1, 65_535))];
}

function settingsOf(flags: StartFlags): object {
  return {
    timeout: flags.timeout,
    envVars: flags.env,
    metadata: flags.metadata,
    secure: true,
    autoPause: flags.onTimeout !== "kill",
    autoPauseMemory: flags.onTimeout !== "pause-disk",
    autoResume: { enabled: flags.autoResume ?? false },
    onNodeLoss: flags.onNodeLoss,
    volumeMounts: flags.volume,
    allow_internet_access: flags.internet ? undefined : false,
    network: {
      allowOut: flags.allowOut,
      // To the API an allowance is only an exception, and by itself would leave everything open.
      denyOut: flags.denyOut ?? (flags.allowOut && [EVERYWHERE]),
      allowPublicTraffic: !flags.private,
      httpsPorts: flags.httpsPort,
      maskRequestHost: flags.maskRequestHost,
    },
  };
}

function create(client: Client, target: string | undefined, flags: StartFlags): Promise<SandboxConnection> {
  const cold = { cpuCount: flags.cpu, memoryMB: flags.memory, diskSizeMB: flags.diskSize, attachedDrives: flags.drive };
  if (flags.cold) {
    if (!target) throw new CliError("Name an image, as in 'varve start --cold python:3.12'.");
    if (process.stderr.isTTY) console.error(`Booting ${target}. A new image is fetched first.`);
    return client.call("POST", "/sandboxes-cold", { image: withAbsolutePath(target), ...cold, ...settingsOf(flags) });
  }
  if (Object.values(cold).some((value) => value !== undefined)) {
    throw new CliError(
      "--cpu, --memory, --disk-size and --drive need --cold. A template's size is set by 'varve pull'.",
    );
  }
  return client.withSnapshot(target ?? "base", (templateID) =>
    client.call("POST", "/v2/sandboxes", { templateID, ...settingsOf(flags) }),
  );
}

async function start(target: string | undefined, flags: StartFlags): Promise<void> {
  const client = new Client();
  const sandbox = await create(client, target, flags);
  if (flags.json) return printJson(sandbox);
  if (flags.detach || !process.stdin.isTTY || !process.stdout.isTTY) return console.log(sandbox.sandboxID);
  const { attachShell } = await import("../guest/shell.ts");
  if ((await attachShell(client, sandbox)) === "detached") return;
  const id = sandbox.sandboxID;
  const fate = flags.onTimeout === "kill" ? "is killed" : "pauses";
  console.error(
    `The sandbox runs on, and ${fate} at its timeout. 'varve connect ${id}' returns; 'varve rm ${id}' ends it.`,
  );
}

export function addStartCommand(program: Command): void {
  const command = program
    .command("start")
    .description("start a sandbox, and open a shell in it or print its ID")
    .argument("[template]", "a template or a snapshot (default: base), or with --cold an image")
    .option("-d, --detach", "print the ID and open no shell, as in a pipe")
    .option("--json", "the same, with its tokens")
    .addOption(timeoutOption())
    .addOption(
      new Option("--on-timeout <action>", "what happens then")
        .choices(["pause", "pause-disk", "kill"])
        .default("pause"),
    )
    .addOption(
      new Option("--on-node-loss <action>", "in a cluster, whether it goes on from its last pause or snapshot").choices(
        ["lose", "restore"],
      ),
    )
    .option("--auto-resume", "let traffic wake it when it is paused")
    .option("-e, --env <KEY=VALUE>", "a variable for every command (repeatable)", collectPair)
    .option("--metadata <KEY=VALUE>", "a label to list it by (repeatable)", collectPair)
    .option("-v, --volume <NAME:PATH[:ro]>", "mount a volume (repeatable)", collectVolume)
    .addOption(new Option("--secure", "envd always needs its token").hideHelp())
    .optionsGroup("Network:")
    .option("--no-internet", "let it reach nothing but what --allow-out names")
    .option("--allow-out <targets>", "addresses, CIDR blocks or domains; without --deny-out, only these", collectList)
    .option("--deny-out <targets>", "addresses or CIDR blocks that it may not reach", collectList)
    .option("--private", "its ports need its traffic token, which --json shows")
    .option("--https-port <ports>", "ports on which it speaks TLS", collectPorts)
    .option("--mask-request-host <host>", "the Host header that its servers see")
    .optionsGroup("From an image:")
    .option("--cold", "boot an image, with no template")
    .option("--drive <IMAGE:PATH[:rw]>", "mount another image (repeatable)", collectDrive);
  withShapeOptions(command).action(start);
}
