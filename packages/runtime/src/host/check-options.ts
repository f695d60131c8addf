import type { RuntimeOptions } from "../assembly.ts";
import { parseNameServer } from "../network/dns/upstream.ts";
import { Perimeter } from "../network/settings.ts";
import { checkRepositoryAddress } from "../repository/s3-address.ts";
import { parseWorkspaces } from "../workspaces/options.ts";
import { checkKernelDirectory } from "./kernel-directory.ts";

/** Throws what a start would about these options' forms and directories, and changes nothing. */
export function checkOptions({
  network = {},
  repository,
  workspaces = [],
  kernelDirectory,
}: Pick<RuntimeOptions, "network" | "repository" | "workspaces" | "kernelDirectory">): void {
  new Perimeter(network);
  for (const server of network.dns ?? []) parseNameServer(server);
  if (repository !== undefined) checkRepositoryAddress(repository);
  parseWorkspaces(workspaces);
  if (kernelDirectory !== undefined) checkKernelDirectory(kernelDirectory);
}
