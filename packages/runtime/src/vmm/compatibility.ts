import type { VmmIdentity } from "./vmm.ts";

/** Neither VMM promises to load what another release saved. QEMU's `microvm` has no versioned machine types. */
const describe = ({ name, version, accelerator }: VmmIdentity): string =>
  `${name} ${version.split(".", 2).join(".")} (${accelerator})`;

/** Says why `own` cannot load what `saved` saved, if it cannot. */
export function whyIncompatible(saved: VmmIdentity, own: VmmIdentity): string | undefined {
  if (describe(saved) !== describe(own))
    return `it was saved by ${describe(saved)}, and this host has ${describe(own)}`;
  if (saved.hardware > own.hardware) return "it has devices that only a later release of Varve knows";
  if (saved.cpuVendor !== own.cpuVendor) return `its CPU is ${saved.cpuVendor}, and this host's is ${own.cpuVendor}`;
  const missing = saved.cpuFeatures.filter((feature) => !own.cpuFeatures.includes(feature));
  return missing.length > 0 ? `this host's CPU lacks ${missing.join(", ")}` : undefined;
}
