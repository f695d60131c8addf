import { readFileSync } from "node:fs";
import { rm } from "node:fs/promises";
import { join } from "node:path";
import { codeOf, messageOf } from "@varve/native/portable";
import { allOrFirstFailure } from "../async/settle.ts";
import { restoreAtStart } from "../cluster/restore.ts";
import { blobsOf } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { namesIn } from "../host/files.ts";
import { Footprint, machineIdOf } from "../machine/footprint.ts";
import type { Host } from "../machine/host.ts";
import { Machine } from "../machine/machine.ts";
import type { Publisher } from "../snapshots/publisher.ts";
import { endNaming } from "../snapshots/templates.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";
import { identityOf, openLink } from "./identity.ts";
import { recordLoss } from "./loss.ts";

function restoreOrLose({ store, logger }: Host, publisher: Publisher, sandbox: SandboxRecord, cause: string): void {
  const { id: sandboxId } = sandbox;
  if (restoreAtStart(store, sandbox))
    logger.warn({ sandboxId }, `Sandbox ${sandboxId} goes back to its last pause or snapshot. ${cause}`);
  else logger.error({ sandboxId }, `Sandbox ${sandboxId} is lost. ${recordLoss(store, publisher, sandbox, cause)}`);
}

/** After a restart of the host, forgets whatever was only in its page cache, so that none is served half written. */
function discardUnsynced(host: Host, publisher: Publisher): void {
  const { store, logger } = host;
  const { database, blobs, snapshots, sandboxes } = store;
  const bootId = readFileSync("/proc/sys/kernel/random/boot_id", "utf8").trim();
  if ((database.meta("bootId") ?? bootId) !== bootId) {
    const isWhole = (id: string): boolean => Boolean(blobs.get(id).synced || blobs.get(id).stored);
    for (const snapshot of snapshots.unpublished()) {
      if (blobsOf(snapshot.content).every(isWhole)) continue;
      logger.error(`The host went down before snapshot ${snapshot.id} had reached its disk. It is discarded.`);
      const sandbox = sandboxes.get(snapshot.sandboxId ?? "");
      database.transaction(() => {
        snapshots.remove(snapshot);
        if (sandbox?.standing.state !== "paused" || sandbox.standing.snapshotId !== snapshot.id) return;
        restoreOrLose(host, publisher, sandbox, "The host went down before its pause had reached the disk.");
      });
    }
    blobs.forgetUnsyncedCopies();
  }
  database.setMeta("bootId", bootId);
}

/** Everything that earlier servers left on the host, by machine. */
async function findFootprints(host: Host): Promise<Map<string, Footprint>> {
  const footprints = new Map<string, Footprint>();
  const footprintOf = (id: string): Footprint => {
    const footprint = footprints.get(id) ?? new Footprint(host, id);
    footprints.set(id, footprint);
    return footprint;
  };
  const { machines } = host.store.directory;
  for (const [id, link] of host.network.adopt()) footprints.set(id, new Footprint(host, id, link));
  for (const id of await namesIn(machines)) footprintOf(id);
  for (const [id, vm] of await host.vmm.adopt(machines)) footprintOf(id).vm = vm;
  for (const attachment of await host.daemon.list()) {
    const id = machineIdOf(attachment);
    if (id !== undefined) footprintOf(id).attachments.push(attachment);
  }
  return footprints;
}

/** Any other failure is the server's own, and no reason to end a VM. */
const isVmFailure = (error: unknown): boolean => codeOf(error) === "VM_FAILED";

async function adopt(host: Host, sandbox: SandboxRecord, footprint: Footprint | undefined): Promise<Machine> {
  const record = footprint && host.store.machines.get(footprint.id);
  const disk = footprint?.attachments.find((attachment) => attachment.kind === "disk");
  if (!footprint?.vm || !record) throw new RuntimeError("VM_FAILED", "Its VM ended while the server was down.");
  if (!disk) throw new RuntimeError("VM_FAILED", "Its disk was detached while the server was down.");
  footprint.place = host.capacity.seat(record.content.memoryMiB);
  footprint.place.occupy(footprint.vm.pid);
  const machine = new Machine(host, footprint, footprint.vm, disk, record);
  try {
    await openLink(footprint.link, sandbox.settings);
    await machine.recover(identityOf(sandbox.id, sandbox.settings, record.content));
    return machine;
  } catch (error) {
    if (!isVmFailure(error)) machine.release(error as RuntimeError);
    else await machine[Symbol.asyncDispose]();
    throw error;
  }
}

/**
 * Makes the host agree with the records, and hands each running sandbox's machine to `own`. A machine that no running sandbox
 * names is removed, which undoes an interrupted create or resume and finishes an interrupted pause or kill.
 */
export async function recover(
  host: Host,
  publisher: Publisher,
  own: (sandbox: SandboxRecord, machine: Machine) => void,
): Promise<void> {
  const { store } = host;
  const running = store.sandboxes.list({ state: "running" });
  const machineIdFor = ({ standing }: SandboxRecord): string =>
    standing.state === "running" ? standing.machineId : "";
  const footprints = await findFootprints(host);
  const wanted = new Set(running.map(machineIdFor));
  await Promise.all(
    [...footprints.values()].filter(({ id }) => !wanted.has(id)).map((orphan) => orphan[Symbol.asyncDispose]()),
  );
  store.machines.keepOnly([...wanted]);
  for (const name of await namesIn(store.directory.scratch)) {
    await rm(join(store.directory.scratch, name), { recursive: true, force: true });
  }
  discardUnsynced(host, publisher);
  for (const id of store.snapshots.toBeNamed()) endNaming(host, id);

  await allOrFirstFailure(
    running.map(async (sandbox) => {
      const footprint = footprints.get(machineIdFor(sandbox)) ?? new Footprint(host, machineIdFor(sandbox));
      try {
        own(sandbox, await adopt(host, sandbox, footprint));
      } catch (error) {
        if (!isVmFailure(error)) throw error;
        restoreOrLose(host, publisher, sandbox, messageOf(error));
        await footprint[Symbol.asyncDispose]();
      }
    }),
  );
  await store.sweeper.removeStrays();
}
