import { type Command, Option } from "commander";
import { integerBetween } from "./arguments.ts";
import { parseHost } from "./listener.ts";

const LOG_LEVELS = ["debug", "info", "warn", "error"] as const;

export interface ObserveFlags {
  readonly logLevel: (typeof LOG_LEVELS)[number];
  readonly metricsPort?: number;
  readonly metricsHost: string;
}

/** The options of every command that runs until it is stopped. */
export function withObserveOptions(command: Command): Command {
  return command
    .addOption(new Option("--log-level <level>", "log only this and worse").choices(LOG_LEVELS).default("info"))
    .option(
      "--metrics-port <port>",
      "serve /metrics, /health and /ready there, with no key (default: nowhere)",
      integerBetween(0, 65_535),
    )
    .option("--metrics-host <address>", "the address of that port", parseHost, "127.0.0.1");
}
