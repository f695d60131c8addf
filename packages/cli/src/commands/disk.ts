import type { Command } from "commander";

export function addDiskCommands(program: Command): void {
  program.command("disk");
}
