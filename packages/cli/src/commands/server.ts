import { type Command, Option } from "commander";
import { dataDirectoryOption, integerBetween, parseSize } from "../arguments.ts";
import type { ServeFlags } from "../serve.ts";
import { withExpiryOptions } from "./storage.ts";

export function addServerCommands(program: Command): void {
  const serve = program
    .command("serve")
    .description("run the server")
    .addOption(dataDirectoryOption())
    .option("--port <port>", "the port of the API, or 0 for any free one", integerBetween(0, 65_535), 8000)
    .option("--host <address>", "the address to listen on", "127.0.0.1")
    .option("--domain <domain>", "sandboxes' ports are at PORT-ID.DOMAIN (default: localhost and the port)")
    .addOption(
      new Option("--repository <location>", "a directory or s3://BUCKET[/PREFIX], remembered for later starts").env(
        "VARVE_REPOSITORY",
      ),
    )
    .option("--cache-size <size>", "the limit of the cache for remote layers (default: 20GiB)", parseSize)
    .option(
      "--pool-size <count>",
      "the least number of loaded VMs for each template in use, or 0 (default: 2)",
      integerBetween(0, 1000),
    )
    .option("--pool-memory <size>", "the limit of all pools together (default: 5% of memory)", parseSize)
    .option("--kernel <dir>", "a guest kernel other than Debian's: a directory with vmlinux and modules/");
  withExpiryOptions(serve).action(async (flags: ServeFlags) => (await import("../serve.ts")).serve(flags));

  program
    .command("stop")
    .description("pause every sandbox, and end every process of a data directory")
    .addOption(dataDirectoryOption())
    .option("--wait", "also wait until the repository has every pause and snapshot")
    .action(async (flags: { dataDir: string; wait?: boolean }) => (await import("../stop.ts")).stop(flags));
}
