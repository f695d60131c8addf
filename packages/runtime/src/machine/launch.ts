import { join } from "node:path";
import { codeOf, messageOf } from "@varve/native/portable";
import { initArguments } from "../apps/init.ts";
import { withSystemDrive } from "../apps/system-drive.ts";
import { allOrFirstFailure } from "../async/settle.ts";
import type { Content } from "../content.ts";
import type { Place } from "../density/capacity.ts";
import { damagedLayer, RuntimeError, storageFull } from "../errors.ts";
import { AGENT_PROTOCOL_VERSION } from "../guest/protocol.ts";
import { newId } from "../ids.ts";
import { type StageTimer, untimed } from "../metrics/operations.ts";
import type { NetworkLink } from "../network/link.ts";
import { Footprint } from "./footprint.ts";
import type { Host } from "./host.ts";
import { Machine } from "./machine.ts";
import { attachRack } from "./rack.ts";

/** Says why this host cannot restore the content's memory, if it cannot. */
export function whyNotRunnable({ vmm }: Host, { memory }: Content): string | undefined {
  if (!memory) return undefined;
  if (memory.agentProtocol <= AGENT_PROTOCOL_VERSION) return vmm.whyNot(memory.vmm);
  return `its agent speaks protocol ${memory.agentProtocol}, from a later release of Varve`;
}

export interface LaunchOptions {
  /** By default it waits for one. */
  readonly place?: Place;
  /** Runs before the VM exists, and gives further arguments for a kernel that boots. */
  readonly prepare?: (link: NetworkLink, machineId: string) => Promise<readonly string[]>;
  readonly timed?: StageTimer;
}

/**
 * Restores the content's memory, or boots its disk if it has none. The machine has a fresh writable layer, and a link
 * that is closed unless `prepare` opens it.
 */
export async function launch(host: Host, given: Content, options: LaunchOptions = {}): Promise<Machine> {
  const reason = whyNotRunnable(host, given);
  if (reason) {
    const message = `This host cannot run the snapshot: ${reason}. Use a host that can, or resume without memory.`;
    throw new RuntimeError("SNAPSHOT_INCOMPATIBLE", message);
  }
  const { store, vmm, prefetcher } = host;
  const { timed = untimed } = options;
  const { cpuCount, memoryMiB, memory } = given;
  await using undo = new AsyncDisposableStack();
  const footprint = undo.use(new Footprint(host, newId()));
  footprint.place = options.place ?? (await host.capacity.admit(memoryMiB));
  try {
    using lease = memory ? undefined : store.blobs.lease();
    const content = lease ? await withSystemDrive(host, given, lease) : given;
    const record = { id: footprint.id, content, mapped: memory?.layers ?? [] };
    store.machines.save(record);
    footprint.makeDirectory();
    prefetcher.fetch(content);
    const upper = join(footprint.directory, "upper");
    const connect = async (): Promise<{ networkNamespace: string; bootArguments: readonly string[] }> => {
      const link = await footprint.takeLink();
      return {
        networkNamespace: link.namespacePath,
        bootArguments: (await options.prepare?.(link, footprint.id)) ?? [],
      };
    };
    const attach = () =>
      allOrFirstFailure([
        footprint.attach(content.disk, { kind: "disk", upper, size: content.diskMiB * 2 ** 20, trace: true }),
        attachRack(host, footprint, content),
        memory && footprint.attach(memory.layers, { kind: "memory" }),
        memory && store.transfers.localFile(memory.state),
      ]);
    const [[disk, rack, mapped, statePath], { networkNamespace, bootArguments }] = await allOrFirstFailure([
      timed("devices", attach),
      timed("network", connect),
    ]);
    const shape = { directory: footprint.directory, cpuCount, memoryMiB, disk, rack, networkNamespace };
    if (mapped && statePath) {
      footprint.vm = await timed("vmm", () => vmm.load({ ...shape, memoryPath: mapped.path, statePath }));
      prefetcher.preload(content, mapped);
    } else {
      const extraArguments = [...initArguments(content.defaults), ...bootArguments];
      const files = await host.bootFiles();
      footprint.vm = await timed("vmm", () => vmm.boot({ ...shape, ...files, extraArguments }));
    }
    footprint.place.occupy(footprint.vm.pid);
    const machine = new Machine(host, footprint, footprint.vm, disk, record);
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
