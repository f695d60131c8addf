#!/usr/bin/env node
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Command } from "commander";
import { addAuthCommands } from "./commands/auth.ts";
import { addBuildCommands } from "./commands/build.ts";
import { addCompletionCommands } from "./commands/completion.ts";
import { addControllerCommand } from "./commands/controller.ts";
import { addDiskCommands } from "./commands/disk.ts";
import { addExecCommands } from "./commands/exec.ts";
import { addGatewayCommand } from "./commands/gateway.ts";
import { addImageCommands } from "./commands/image.ts";
import { addKeyCommands } from "./commands/key.ts";
import { addLayerCommands } from "./commands/layer.ts";
import { addNodeCommands } from "./commands/node.ts";
import { addSandboxCommands } from "./commands/sandbox.ts";
import { addSchedulerCommand } from "./commands/scheduler.ts";
import { addServerCommands } from "./commands/server.ts";
import { addSnapshotCommands } from "./commands/snapshot.ts";
import { addStorageCommands } from "./commands/storage.ts";
import { addTopCommand } from "./commands/top.ts";
import { addVolumeCommands } from "./commands/volume.ts";
import { configure } from "./config/configure.ts";
import { printableText } from "./listing.ts";

/** Expected failures carry a code and say what to do. Anything else is a bug, and its stack is worth showing. */
function describe(error: unknown): string {
  if (error instanceof SuppressedError)
    return `${describe(error.suppressed)}\nThen, cleaning up: ${describe(error.error)}`;
  if (!(error instanceof Error)) return String(error);
  return "code" in error ? error.message : (error.stack ?? error.message);
}

// A reader that has seen enough, such as `head`, is no failure.
process.stdout.on("error", (error: NodeJS.ErrnoException) => {
  if (error.code !== "EPIPE") console.error(`varve: cannot write to standard output: ${error.message}`);
  process.exit(error.code === "EPIPE" ? 0 : 1);
});

// Commands import their packages when they run, so that each pays only for what it uses.
const program = new Command("varve")
  .description("Self-hosted microVM sandboxes for AI agents")
  .version(
    JSON.parse(readFileSync(join(import.meta.dirname, "../package.json"), "utf8")).version,
    "--version",
    "print the release",
  )
  .enablePositionalOptions()
  .showHelpAfterError("Add --help to see what it takes.");
addServerCommands(program.commandsGroup("Set-up:"));
addGatewayCommand(program);
addSchedulerCommand(program);
addControllerCommand(program);
addNodeCommands(program);
addAuthCommands(program);
addCompletionCommands(program);
addSandboxCommands(program.commandsGroup("Sandboxes:"));
addTopCommand(program);
addExecCommands(program.commandsGroup("Inside a sandbox:"));
addSnapshotCommands(program.commandsGroup("Templates and storage:"));
addVolumeCommands(program);
addKeyCommands(program);
addBuildCommands(program);
addStorageCommands(program);
addImageCommands(program.commandsGroup("With no server:"));
addLayerCommands(program);
addDiskCommands(program);
configure(program);

try {
  await program.parseAsync();
} catch (error) {
  console.error(`varve: ${printableText(describe(error))}`);
  process.exitCode = 1;
}
