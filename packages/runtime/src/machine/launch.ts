import { join } from "node:path";
import { allOrFirstFailure } from "../async/settle.ts";
import type { Content } from "../content.ts";
import { codeOf, damagedLayer, messageOf, RuntimeError, storageFull } from "../errors.ts";
import { AGENT_PROTOCOL_VERSION } from "../guest/protocol.ts";
import { newId } from "../ids.ts";
import { Footprint } from "./footprint.ts";
import type { Host } from "./host.ts";
import { Machine } from "./machine.ts";

/** Says why this host cannot restore the content's memory, if it cannot. */
export function whyNotRunnable({ vmm }: Host, { memory }: Content): string | undefined {
  if (!memory) return undefined;
  if (memory.agentProtocol <= AGENT_PROTOCOL_VERSION) return vmm.whyNot(memory.vmm);
  return `its agent speaks protocol ${memory.agentProtocol}, from a later release of Varve`;
}

/** Restores the content's memory, or boots its disk if it has none. The machine has a fresh writable layer. */
export async function launch(host: Host, content: Content): Promise<Machine> {
  const reason = whyNotRunnable(host, content);
  if (reason) {
    const message = `This host cannot run the snapshot: ${reason}. Use a host that can, or resume without memory.`;
    throw new RuntimeError("SNAPSHOT_INCOMPATIBLE", message);
  }
  const { store, vmm, prefetcher } = host;
  const { cpuCount, memoryMiB, memory } = content;
  await using undo = new AsyncDisposableStack();
  const footprint = undo.use(new Footprint(host, newId()));
  const record = { id: footprint.id, content, mapped: memory?.layers ?? [] };
  try {
    store.machines.save(record);
    footprint.makeDirectory();
    prefetcher.fetch(content);
    const upper = join(footprint.directory, "upper");
    const disk = footprint.attach(content.disk, { kind: "disk", upper, size: content.diskMiB * 2 ** 20, trace: true });
    const shape = { directory: footprint.directory, cpuCount, memoryMiB };
    if (memory) {
      const [attached, mapped, statePath] = await allOrFirstFailure([
        disk,
        footprint.attach(memory.layers, { kind: "memory" }),
        store.transfers.localFile(memory.state),
      ]);
      footprint.vm = await vmm.load({ ...shape, disk: attached, memoryPath: mapped.path, statePath });
      prefetcher.preload(content, mapped);
    } else {
      const [attached, files] = await allOrFirstFailure([disk, host.bootFiles()]);
      footprint.vm = await vmm.boot({ ...shape, disk: attached, ...files });
    }
    const machine = new Machine(host, footprint, footprint.vm, await disk, record);
    undo.move();
    return machine;
  } catch (error) {
    throw storageFull(error, store.directory.root) ?? explain(error);
  }
}

function explain(cause: unknown): unknown {
  const damaged = ["OVERLAYBD_CORRUPT", "OVERLAYBD_NOT_SEALED", "OVERLAYBD_UNSUPPORTED", "OVERLAYBD_IO"];
  return damaged.includes(codeOf(cause) ?? "") ? damagedLayer(messageOf(cause), cause) : cause;
}
