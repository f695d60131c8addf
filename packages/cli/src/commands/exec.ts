// The commands that work inside a sandbox, through envd.
import { type Command, InvalidArgumentError, Option } from "commander";
import { collectPair, integerBetween } from "../arguments.ts";
import { Client } from "../client.ts";
import { CliError } from "../errors.ts";
import type { PortPair } from "../guest/forward.ts";
import type { Session } from "../guest/session.ts";

interface UserFlag {
  readonly user?: string;
}

interface ExecFlags extends UserFlag {
  readonly workdir?: string;
  readonly env?: Record<string, string>;
  readonly tty?: boolean;
}

const userOption = (): Option => new Option("-u, --user <name>", "act as this user, and not the sandbox's default");

async function enter<Result>(
  id: string,
  flags: UserFlag,
  work: (session: Session) => Promise<Result>,
): Promise<Result> {
  const client = new Client();
  const [sandbox, { inSandbox }] = await Promise.all([client.connect(id), import("../guest/session.ts")]);
  return inSandbox(client, sandbox, flags.user, work);
}

async function exec(id: string, words: string[], flags: ExecFlags): Promise<void> {
  const command = { argv: words[0] === "--" ? words.slice(1) : words, env: flags.env, cwd: flags.workdir };
  if (!command.argv[0]) throw new CliError("Name a command after the ID, as in 'varve exec ID ls -l'.");
  if (words[0].startsWith("-") && words[0] !== "--") {
    throw new CliError(`Options go before the ID, as in 'varve exec ${words[0]} ... ID COMMAND'.`);
  }
  process.exitCode = await enter(id, flags, async (session) => {
    const { orShellExitCode, runWithPipes } = await import("../guest/pipes.ts");
    const run = flags.tty ? (await import("../guest/terminal.ts")).runOnTerminal : runWithPipes;
    return orShellExitCode(command.argv[0], run(session, command));
  });
}

function collectPorts(text: string, pairs: PortPair[] = []): PortPair[] {
  const [, local, remote] = /^(?:(\d*):)?(\d+)$/.exec(text.trim()) ?? [];
  if (!remote) throw new InvalidArgumentError("Give a port such as 8080, or LOCAL:REMOTE such as 3000:80.");
  return [
    ...pairs,
    { local: integerBetween(0, 65535)((local ?? remote) || "0"), remote: integerBetween(1, 65535)(remote) },
  ];
}

export function addExecCommands(program: Command): void {
  program
    .command("exec")
    .description("run a command in a sandbox, with this one's input, output and exit code")
    .argument("<id>")
    .argument("<command...>", "a program and its arguments, which no shell reads")
    .addOption(userOption())
    .option("-w, --workdir <dir>", "run it there")
    .option("-e, --env <KEY=VALUE>", "a variable for it (repeatable)", collectPair)
    .option("-t, --tty", "give it a terminal")
    .addOption(new Option("-i, --interactive", "input is always passed on").hideHelp())
    .passThroughOptions()
    .action(exec);

  program
    .command("connect")
    .alias("cn")
    .description("open a shell in a sandbox, and resume the sandbox if it is paused")
    .argument("<id>")
    .addOption(userOption())
    .option("--attach <pid>", "return to a shell that was left with Ctrl-]", integerBetween(1, 2 ** 31))
    .action(async (id: string, flags: UserFlag & { attach?: number }) => {
      const client = new Client();
      const [sandbox, { attachShell }] = await Promise.all([client.connect(id), import("../guest/shell.ts")]);
      await attachShell(client, sandbox, flags);
    });

  program
    .command("upload")
    .description("copy a file or a directory into a sandbox, with its modes and links")
    .argument("<id>")
    .argument("<source>", "on this machine; DIR/. means what is in DIR")
    .argument("[destination]", "in the sandbox; by default its working directory")
    .addOption(userOption())
    .action(async (id: string, source: string, destination: string | undefined, flags: UserFlag) => {
      const { upload } = await import("../guest/upload.ts");
      await enter(id, flags, (session) => upload(session, source, destination ?? ""));
    });

  program
    .command("download")
    .description("copy a file or a directory out of a sandbox, with its modes and links")
    .argument("<id>")
    .argument("<source>", "in the sandbox; DIR/. means what is in DIR")
    .argument("[destination]", "on this machine", ".")
    .addOption(userOption())
    .option("-f, --force", "replace files that exist")
    .action(async (id: string, source: string, destination: string, flags: UserFlag & { force?: boolean }) => {
      const { download } = await import("../guest/download.ts");
      await enter(id, flags, (session) => download(session, source, destination, flags.force ?? false));
    });

  program
    .command("port-forward")
    .description("reach a sandbox's TCP ports on this machine")
    .argument("<id>")
    .argument("<ports...>", "PORT, or LOCAL:REMOTE; a LOCAL of 0 takes any free port", collectPorts)
    .option("--address <host>", "where to listen", "127.0.0.1")
    .action(async (id: string, pairs: PortPair[], flags: { address: string }) => {
      const { forwardPorts } = await import("../guest/forward.ts");
      await enter(id, {}, (session) => forwardPorts(session, pairs, flags.address));
    });
}
