// What no single setting's parser can see.
import type { NetworkSettings } from "@varve/runtime";
import { checkOptions } from "@varve/runtime/host";
import { tlsFilesOf } from "../listener.ts";
import type { ServeFlags } from "../serve.ts";

export const networkOf = (flags: Partial<ServeFlags>): NetworkSettings => ({
  mode: flags.network,
  range: flags.networkRange,
  allow: flags.networkAllow,
  deny: flags.networkDeny,
  dns: flags.networkDns,
});

/** Takes any service's settings, of which those that are given mean what they do to `serve`. */
export function checkSettings(flags: Partial<ServeFlags>): void {
  tlsFilesOf(flags);
  const { repository, workspace: workspaces, kernel: kernelDirectory } = flags;
  checkOptions({ network: networkOf(flags), repository, workspaces, kernelDirectory });
}
