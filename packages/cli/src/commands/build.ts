import { type Command, InvalidArgumentError } from "commander";
import { collectList, collectPair, withShapeOptions } from "../arguments.ts";
import type { BuildFlags } from "../build/run-build.ts";
import { Client, segment } from "../client.ts";
import { CliError } from "../errors.ts";

/** A name alone takes its value from the environment, which keeps it off the command line. */
function collectArgument(text: string, earlier: Record<string, string> = {}): Record<string, string> {
  if (text.includes("=")) return collectPair(text, earlier);
  const value = process.env[text];
  if (value === undefined) throw new InvalidArgumentError("Give NAME=VALUE, or the name of a variable that is set.");
  return { ...earlier, [text]: value };
}

async function prepare(client: Client, name: string): Promise<void> {
  for (let isFirst = true; ; isFirst = false) {
    try {
      return await client.call("POST", `/varve/templates/${segment(name)}/prepare`);
    } catch (error) {
      if (!(error instanceof CliError && error.status === 503 && error.message.includes("is being built"))) throw error;
      if (isFirst) console.error(`Building ${name}, which takes some minutes.`);
    }
  }
}

export function addBuildCommands(program: Command): void {
  const build = program
    .command("build")
    .description("make a template from a Dockerfile, and print its ID")
    .argument("[context]", "the directory whose files COPY takes, or a Dockerfile in it", ".")
    .option("--name <name>", "the template's name, or NAME:TAG")
    .option("-f, --file <dockerfile>", "by default CONTEXT/Dockerfile, and - for standard input")
    .option("--tag <tag>", "give it these tags in place of the default one", collectList)
    .option("--target <stage>", "the stage to build (default: the last)")
    .option("--build-arg <name=value>", "a value for an ARG", collectArgument)
    .option("--start-cmd <command>", "what runs in every sandbox (default: the Dockerfile's ENTRYPOINT and CMD)")
    .option("--ready-cmd <command>", "succeeds once that is ready (default: its HEALTHCHECK, or a wait of 20 s)")
    .option("--no-cache", "run every step again")
    .option("-d, --detach", "return once the build has started")
    .option("--dry-run", "check the Dockerfile and print its steps, and build nothing");
  withShapeOptions(build).action(async (context: string, flags: BuildFlags) => {
    await (await import("../build/run-build.ts")).runBuild(context, flags);
  });

  program
    .command("prepare")
    .description("make built-in templates now, so that no first sandbox waits for them")
    .argument("<name...>", "such as code-interpreter-v1 or desktop")
    .action(async (names: string[]) => {
      const client = new Client();
      for (const name of names) await prepare(client, name);
    });
}
