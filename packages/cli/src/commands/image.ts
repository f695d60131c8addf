import type { Command } from "commander";

export function addImageCommands(program: Command): void {
  program.command("image");
}
