// Commands that get a host ready for the server.
import type { Command } from "commander";
import { withLibraryOptions } from "../config/libraries.ts";
import { keyOf, schemaOf } from "../config/schema.ts";
import type { HostFlags } from "../doctor/doctor.ts";
import { CliError } from "../errors.ts";
import type { InstallFlags } from "../systemd/install.ts";

const CHECKED_SETTINGS = /^(data-dir|vmm|network.*|cache-size|kernel|workspace|repository|tls-.*)$/;
const ROOT_HELP = "only change the files below this directory, as for an image of a host";

async function setUp({ compileOnly }: { compileOnly?: boolean }): Promise<void> {
  if (process.platform !== "linux" || process.arch !== "x64") {
    throw new CliError("The server needs Linux on x86-64. The client commands need no set-up.");
  }
  const { compile, defaultCacheDirectory, fillCache } = await import("@varve/runtime/host");
  const report = (text: string): void => console.error(`varve: ${text}`);
  if (!compileOnly && process.getuid?.() !== 0) throw new CliError("Making images needs root. Run this with sudo.");
  report("compiling the addons and the guest agent");
  await compile();
  if (!compileOnly) await fillCache({ directory: defaultCacheDirectory(), report });
  report("ready");
}

export function addHostCommands(program: Command, serve: Command): void {
  withLibraryOptions(program.command("setup"), { hidden: true })
    .description("compile the addons, fetch the guest kernel and Firecracker, and make the base image")
    .option("--compile-only", "fetch nothing")
    .action(setUp);

  const doctor = withLibraryOptions(program.command("doctor"), { hidden: true })
    .description("check what the server needs of this host, and change nothing")
    .option("--json", "print JSON")
    .action(async (flags: HostFlags) => (await import("../doctor/doctor.ts")).doctor(flags));
  for (const option of serve.options) if (CHECKED_SETTINGS.test(keyOf(option))) doctor.addOption(option);

  program
    .command("install")
    .description("run the server under systemd; again after an upgrade")
    .option("--data-dir <dir>", "for the configuration file, if there is none yet")
    .option("--no-start", "do not start or restart the server")
    .option("--force", "go on even if 'varve doctor' would fail")
    .option("--root <dir>", ROOT_HELP)
    .action(async (flags: InstallFlags) =>
      (await import("../systemd/install.ts")).install(flags, serve, schemaOf(program)),
    );

  program
    .command("uninstall")
    .description("pause every sandbox and remove the systemd units; the data stays")
    .option("--force", "go on even if that ends sandboxes that could not be paused")
    .option("--root <dir>", ROOT_HELP)
    .action(async (flags: InstallFlags) => (await import("../systemd/install.ts")).uninstall(flags));
}
