// Gives commands their variables and their file. What that takes is loaded only when one of them runs.
import { type Command, Option } from "commander";
import { CliError } from "../errors.ts";
import { printable } from "../listing.ts";
import { printTable } from "../output.ts";
import { exportToLibraries } from "./libraries.ts";
import type { Resolved } from "./resolve.ts";
import { DEFAULT_FILE, type Schema, type Setting, schemaOf, settingsOf } from "./schema.ts";
import { withoutPasswords } from "./values.ts";

/** These act on a server's host, so those of their options that `serve` also has are its settings. */
const BESIDE_THE_SERVER = ["stop", "setup", "doctor"];

function show(settings: readonly Resolved[]): void {
  const rows = settings.flatMap(({ key, value, origin }) =>
    value === undefined ? [] : [[key, printable(withoutPasswords(JSON.stringify(value))), origin]],
  );
  printTable(["SETTING", "VALUE", "FROM"], rows);
}

async function apply(command: Command, service: string, schema: Schema, required: readonly Setting[]): Promise<void> {
  const { misspeltVariables, resolveSettings } = await import("./resolve.ts");
  const warnings = misspeltVariables(schema, process.env);
  if (warnings.length > 0) {
    const logger = (await import("../logger.ts")).createLogger();
    for (const warning of warnings) logger.warn(warning);
  }
  const settings = await resolveSettings(command, service, schema, process.env);
  for (const { key, variable, option } of required) {
    if (command.getOptionValue(option.attributeName()) !== undefined) continue;
    throw new CliError(`Give ${option.long}, or ${variable}, or ${key} in the configuration file.`);
  }
  exportToLibraries(settings);
  if (!command.getOptionValue("showConfig")) return;
  (await import("./checks.ts")).checkSettings(command.opts());
  show(settings);
  process.exit(0);
}

/** Call it when every command has been added. */
export function configure(program: Command): void {
  const schema = schemaOf(program);
  for (const command of program.commands) {
    const service = BESIDE_THE_SERVER.includes(command.name()) ? "serve" : command.name();
    if (!schema.has(service)) continue;
    const settings = [...settingsOf(command).values()];
    const required = settings.filter(({ option }) => option.mandatory);
    // Commander would settle both before the file is read.
    for (const { option } of settings) Object.assign(option, { mandatory: false, envVar: undefined });
    command.option(
      "--config <file>",
      `a TOML file of settings (default: VARVE_CONFIG, or ${DEFAULT_FILE} if it exists)`,
    );
    if (service === command.name()) {
      command
        .option("--show-config", "only check the settings, and print each with where it comes from")
        .addHelpText("after", "\nEach is also a variable and a key: --log-level, VARVE_LOG_LEVEL, log-level.");
    } else {
      // For systemd's unit, which asks whether `stop` can read the file.
      command.addOption(new Option("--show-config").hideHelp());
    }
    command.hook("preAction", () => apply(command, service, schema, required));
  }
  program.command("__reference", { hidden: true }).action(async () => {
    process.stdout.write((await import("./reference.ts")).referencePage(schema));
  });
}
