import { type Command, InvalidArgumentError, Option } from "commander";
import {
  collectEach,
  DEFAULT_CACHE_BYTES,
  dataDirectoryOption,
  durationBetween,
  integerBetween,
  parseLargeSize,
  sizeBetween,
} from "../arguments.ts";
import { withLibraryOptions } from "../config/libraries.ts";
import { withNodeOptions } from "../join.ts";
import { withListenOptions } from "../listener.ts";
import { withObserveOptions } from "../observe-options.ts";
import type { ServeFlags } from "../serve.ts";
import type { StopFlags } from "../stop.ts";
import { addHostCommands } from "./host.ts";
import { withExpiryOptions } from "./storage.ts";

function parseFactor(text: string): number {
  if (/^\d{1,4}(\.\d+)?$/.test(text) && Number(text) > 0) return Number(text);
  throw new InvalidArgumentError("Give a number above 0 and below 10000, such as 4 or 1.5.");
}

function parseServiceUrl(text: string): string {
  if (/^https?:$/.test(URL.parse(text)?.protocol ?? "")) return text;
  throw new InvalidArgumentError("Give a URL such as http://127.0.0.1:9000.");
}

const vmmOption = (): Option =>
  new Option("--vmm <vmm>", "what runs the guests").choices(["auto", "firecracker", "qemu"]).default("auto");

export function addServerCommands(program: Command): void {
  const serve = withListenOptions(
    program.command("serve").description("run the server").addOption(dataDirectoryOption()),
  )
    .option("--api-key-file <file>", "holds the admin key (default: VARVE_API_KEY, or a generated key)")
    .option("--extension-url <url>", "a service to call at each start and stop of a sandbox", parseServiceUrl)
    .option("--repository <location>", "a directory or s3://BUCKET[/PREFIX], remembered for later starts")
    .addOption(
      new Option("--cache-size <size>", "the limit of the cache for remote layers")
        .argParser(sizeBetween("1MiB", "2TiB"))
        .default(DEFAULT_CACHE_BYTES, "20GiB"),
    )
    .option(
      "--pool-size <count>",
      "the least number of loaded VMs for each template in use, or 0 (default: 2)",
      integerBetween(0, 1000),
    )
    .option("--pool-memory <size>", "the limit of all pools together (default: 5% of memory)", parseLargeSize)
    .option("--kernel <dir>", "a guest kernel other than Debian's: a directory with vmlinux and modules/")
    .option(
      "--workspace <[team/]name=location>",
      "a directory or s3://BUCKET[/PREFIX] that sandboxes may share (repeatable)",
      collectEach,
    )
    .option("--allow-boot-arg <prefix>", "let cold starts add kernel arguments that begin so (repeatable)", collectEach)
    .addOption(vmmOption())
    .option("--memory-limit <size>", "what all VMs together may take (default: the host's memory)", parseLargeSize)
    .option(
      "--overcommit <factor>",
      "how many times the memory limit the sandboxes' sizes may add up to (default: 10)",
      parseFactor,
    )
    .option(
      "--admission-wait <duration>",
      "how long a start waits for room (default: 45s)",
      durationBetween("0s", "1d"),
    )
    .addOption(new Option("--network <mode>", "whether guests have one").choices(["nat", "none"]).default("nat"))
    .option("--network-range <cidr>", "where sandboxes' addresses come from (default: 10.213.0.0/16)")
    .option("--network-allow <cidr[:port]>", "a private range that guests may reach (repeatable)", collectEach)
    .option("--network-deny <cidr>", "a further range that no guest reaches (repeatable)", collectEach)
    .option("--network-dns <address[:port]>", "a resolver for guests (repeatable; default: the host's)", collectEach);
  withNodeOptions(withExpiryOptions(withObserveOptions(withLibraryOptions(serve)), { standing: true })).action(
    async (flags: ServeFlags) => {
      // Before anything that needs an addon is imported, and before a first sandbox misses a program.
      (await import("@varve/runtime/host")).checkCompiled();
      await (await import("../serve.ts")).serve(flags);
    },
  );

  withLibraryOptions(program.command("stop"), { hidden: true })
    .description("pause every sandbox, and end every process of a data directory")
    .addOption(dataDirectoryOption())
    .addOption(vmmOption().hideHelp())
    .option("--wait", "also wait until the repository has every pause and snapshot")
    .action(async (flags: StopFlags) => (await import("../stop.ts")).stop(flags));

  addHostCommands(program, serve);
}
