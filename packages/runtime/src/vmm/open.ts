import { RuntimeError } from "../errors.ts";
import { Qemu } from "./qemu.ts";
import type { Vmm } from "./vmm.ts";

export const VMM_CHOICES = ["auto", "firecracker", "qemu"] as const;
export type VmmChoice = (typeof VMM_CHOICES)[number];

export interface VmmOptions {
  readonly choice?: VmmChoice;
  /** Where set-up puts Firecracker. */
  readonly cacheDirectory: string;
}

export async function openVmm({ choice = "auto" }: VmmOptions): Promise<Vmm> {
  if (choice === "firecracker") throw new RuntimeError("HOST_UNFIT", "There is no driver for Firecracker.");
  return Qemu.open();
}
