import type { DeviceCounts, DeviceKind } from "../devices.ts";
import { noCounts } from "../serving/checked-target.ts";

export type Totals = Record<Exclude<DeviceKind, "rack">, DeviceCounts>;

const NONE: DeviceCounts = noCounts();
const NAMES = Object.keys(NONE) as (keyof DeviceCounts)[];

export const noTotals = (): Totals => ({ disk: NONE, memory: NONE, drive: NONE });

/** A rack's requests are counted by its drives already. */
export function addToTotals(totals: Totals, kind: DeviceKind, counts: DeviceCounts): void {
  if (kind === "rack") return;
  const sum = { ...totals[kind] };
  for (const name of NAMES) sum[name] += counts[name];
  totals[kind] = sum;
}
