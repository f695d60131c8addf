import type { Command } from "commander";

export function addLayerCommands(program: Command): void {
  program.command("layer");
}
