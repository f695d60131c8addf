// The last stage of every template: boot its disk, start its program, and capture the machine.
import { within } from "../async/settle.ts";
import { blobsOf, type Content } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Guest } from "../guest/index.ts";
import type { Host } from "../machine/host.ts";
import { launch } from "../machine/launch.ts";
import { LOGIN_SHELL } from "../machine/pool.ts";
import { saveTrace } from "../machine/traces.ts";
import type { Details } from "../snapshots/details.ts";
import type { Lease } from "../store/blobs.ts";
import { startAndAwait } from "./commands.ts";

/** An image's own programs run in these steps, and may never end. */
const STEP_MS = 120_000;

/** What most commands start. */
const PYTHON = ["/bin/sh", "-c", "python3 -c pass"];

export interface BakeOptions {
  readonly details: Details;
  readonly needsGrowing: boolean;
  /** Pins what is captured. */
  readonly lease: Lease;
  readonly signal: AbortSignal;
  /** Gets the start command's output. */
  readonly onLine?: (line: string) => void;
}

export function answered<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  return within(STEP_MS, work, () => new RuntimeError("VM_FAILED", "The image's guest stopped answering."), signal);
}

export async function bake(host: Host, unbooted: Content, options: BakeOptions): Promise<Content> {
  const { details, lease, signal, onLine } = options;
  const identity = { hostname: "template", defaults: unbooted.defaults };
  const step = <T>(work: Promise<T>): Promise<T> => answered(work, signal);
  const exercise = async (guest: Guest): Promise<void> => {
    // An image need not have the program.
    for (const argv of [LOGIN_SHELL, PYTHON]) await step(guest.run(argv).catch(() => {}));
  };

  let captured = unbooted;
  await using booted = await launch(host, unbooted);
  const guest = await step(booted.start(identity));
  if (options.needsGrowing) await step(guest.growDisk(unbooted.diskMiB * 2 ** 20));
  await step(guest.prepareTemplate());
  // What this reads into the guest's cache is then shared by all of the template's sandboxes.
  await exercise(guest);
  await startAndAwait(guest, details, { env: details.buildEnv, signal, onLine });
  await step(guest.startReclaim());
  await booted.capture({ memory: true, wholeDisk: true, last: true }, (content) => {
    host.store.blobs.pin(lease.id, blobsOf(content));
    captured = { ...content, sharedDiskLayers: content.disk.length };
  });
  const boot = await booted.diskReads();
  await booted[Symbol.asyncDispose]();

  // A trial start proves that the capture restores, and shows what a start reads.
  await using trial = await launch(host, captured);
  const restored = await step(trial.start(identity));
  const firstAnswer = await trial.touchedMemory();
  await exercise(restored);
  const trace = { firstAnswer, memory: await trial.touchedMemory(), disk: await trial.diskReads(), boot };
  return { ...captured, traces: [saveTrace(host.store.blobs, lease.id, trace)] };
}
