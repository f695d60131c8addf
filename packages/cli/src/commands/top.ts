import { type Command, Option } from "commander";
import { durationBetween } from "../arguments.ts";
import { type OutputFlags, withOutputOptions } from "../listing.ts";

export interface TopFlags extends OutputFlags {
  readonly interval: number;
  readonly sort: "cpu" | "memory" | "disk";
  readonly once?: boolean;
}

export function addTopCommand(program: Command): void {
  const command = program
    .command("top")
    .description("show the nodes and the busiest sandboxes, live on a terminal and once elsewhere")
    .option("--interval <duration>", "the time between looks", durationBetween("1s", "1d"), 2)
    .addOption(new Option("--sort <column>", "what comes first").choices(["cpu", "memory", "disk"]).default("cpu"))
    .option("--once", "look once, even on a terminal");
  withOutputOptions(command).action(async (flags: TopFlags) => (await import("../top/top.ts")).top(flags));
}
