// The steps of a capture that concern the guest and its memory.
import { statfsSync } from "node:fs";
import { messageOf } from "@varve/native/portable";
import { within } from "../async/settle.ts";
import type { Content } from "../content.ts";
import { diskIsFull, RuntimeError, storageFull } from "../errors.ts";
import type { Guest } from "../guest/index.ts";
import { AGENT_PROTOCOL_VERSION } from "../guest/protocol.ts";
import type { MachineRecord } from "../store/machine-records.ts";
import type { Range } from "../vmm/page-map.ts";
import type { Vm } from "../vmm/vmm.ts";
import type { Host } from "./host.ts";
import { captureMemory } from "./memory-capture.ts";

const FREEZE_MS = 120_000;
const NEARLY_FULL_BYTES = 2 ** 20;

/** Has the guest write its cache back and hold further writes, until the result is disposed of. */
export async function freezeDisk(guest: Guest): Promise<AsyncDisposable> {
  const frozen = guest.freezeDisk();
  try {
    await within(
      FREEZE_MS,
      frozen,
      () => new RuntimeError("VM_FAILED", "The guest did not write its cache back in time."),
    );
  } catch (error) {
    frozen.then(() => guest.thawDisk()).catch(() => {});
    throw error;
  }
  return { [Symbol.asyncDispose]: () => guest.thawDisk() };
}

export interface SavedMemory {
  readonly memory: NonNullable<Content["memory"]>;
  readonly touched: Range[];
}

/** Adds a layer to a stopped VM's memory and saves its state, as new blobs that `owner` pins. */
export async function saveMemory(
  { store, vmm }: Host,
  vm: Vm,
  record: MachineRecord,
  owner: string,
): Promise<SavedMemory> {
  const { database, blobs } = store;
  const before = record.content.memory;
  const below = before?.layers ?? [];
  const sinceLaunch = below.slice(below.findLastIndex((id) => record.mapped.includes(id)) + 1);
  const [layer, state] = database.transaction(() => [blobs.create("memory", owner), blobs.create("file", owner)]);
  const earlier = sinceLaunch.map((id) => blobs.path(id));
  const touched = await vm.save(blobs.path(state), (pages) => captureMemory(pages, earlier, blobs.path(layer)));
  database.transaction(() => {
    for (const id of [layer, state]) blobs.written(id);
  });
  // The agent and the devices are still those that the machine booted with.
  const { agentProtocol = AGENT_PROTOCOL_VERSION, vmm: identity = vmm.identity } = before ?? {};
  return { memory: { layers: [...below, layer], state, vmm: identity, agentProtocol }, touched };
}

export function explainCaptureFailure(failure: unknown, directory: string): RuntimeError {
  const cause = failure instanceof SuppressedError ? failure.suppressed : failure;
  // Not every library says why it could not write.
  const { bfree, bsize } = statfsSync(directory);
  if (bfree * bsize < NEARLY_FULL_BYTES) return diskIsFull(directory, cause);
  return (
    storageFull(cause, directory) ?? new RuntimeError("VM_FAILED", `The capture failed: ${messageOf(cause)}`, { cause })
  );
}
