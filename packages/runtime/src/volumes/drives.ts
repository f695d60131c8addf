import { codeOf } from "@varve/native/portable";
import type { Drive, Mount } from "../content.ts";
import type { Machine } from "../machine/machine.ts";
import type { Ledger, OpenVolume } from "./ledger.ts";

interface Placement {
  readonly mounts: Mount[];
  readonly writable: boolean;
  readonly holder: string;
}

/** Attaches a volume that the ledger has given out. */
export async function attachVolume(
  ledger: Ledger,
  machine: Machine,
  { document, layers }: OpenVolume,
  { mounts, writable, holder }: Placement,
): Promise<Drive> {
  const { id, name, sizeMiB, generation } = document;
  const volume = { id, holder, writes: writable, generation };
  const drive = { name, sizeMiB, layers: [...layers], sharedLayers: 0, readOnly: !writable, mounts, volume };
  if (writable)
    return machine.withRack((rack) => rack.attach(drive, (bay) => ledger.lend(id, machine.id, bay, layers)));
  try {
    return await machine.withRack((rack) => rack.attach(drive));
  } catch (error) {
    if (!(error instanceof Error && codeOf(error.cause) === "EROFS")) throw error;
    // Its last writer left a journal to replay, which this reader does in a layer of its own.
    return machine.withRack((rack) => rack.attach({ ...drive, sharedLayers: layers.length, readOnly: false }));
  }
}
