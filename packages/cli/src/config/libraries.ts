// Settings that the packages below read from the environment, as do the processes that they start.
import { resolve } from "node:path";
import { type Command, Option } from "commander";
import { collectList } from "../arguments.ts";
import type { Resolved } from "./resolve.ts";
import { keyOf, variableOf } from "./schema.ts";

/** An empty one stays so, to be refused. */
const absolute = (path: string): string => path && resolve(path);

const libraryOptions = (): Option[] => [
  new Option(
    "--cache-dir <dir>",
    "keeps the guest kernel and the built-in images (default: /var/cache/varve)",
  ).argParser(absolute),
  new Option("--emulate", "run guests under emulation, even where the CPU has KVM"),
  new Option(
    "--firecracker <file>",
    "Firecracker, with its jailer beside it (default: the PATH's, or set-up's)",
  ).argParser(absolute),
  new Option(
    "--cgroup-parent <path>",
    "the cgroup that VMs go below, as /proc/PID/cgroup names it (default: the server's)",
  ),
  new Option("--no-io-uring", "read layers' files on a thread pool, not with io_uring"),
  new Option("--registry-mirrors <[registry=]url>", "tried before the registry, or Docker Hub (repeatable)").argParser(
    collectList,
  ),
  new Option("--plain-http <registry>", "a registry that may be reached without TLS (repeatable)").argParser(
    collectList,
  ),
  new Option(
    "--team-registries <registry>",
    "an internal registry that teams' keys may pull from (repeatable)",
  ).argParser(collectList),
  new Option("--cert-dir <dir>", "holds registries' certificates (default: /etc/docker/certs.d)").argParser(absolute),
];

export function withLibraryOptions(command: Command, { hidden = false } = {}): Command {
  for (const option of libraryOptions()) command.addOption(option.hideHelp(hidden));
  return command;
}

export function exportToLibraries(settings: readonly Resolved[]): void {
  const keys = libraryOptions().map(keyOf);
  for (const { key, value, origin } of settings) {
    if (!keys.includes(key) || origin === "default") continue;
    process.env[variableOf(key)] = String(typeof value === "boolean" ? Number(value) : (value ?? ""));
  }
}
