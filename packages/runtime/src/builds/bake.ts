// The last stage of every template: boot its disk, start its program, and capture the machine.
import { blobsOf, type Content } from "../content.ts";
import type { Guest } from "../guest/index.ts";
import type { SpawnOptions } from "../guest/spawn.ts";
import type { Host } from "../machine/host.ts";
import { LOGIN_SHELL } from "../machine/pool.ts";
import { saveTrace } from "../machine/traces.ts";
import type { Details } from "../snapshots/details.ts";
import type { Lease } from "../store/blobs.ts";
import { READY_MS_MAX, startAndAwait } from "./commands.ts";
import { answered, launchForBuild } from "./machines.ts";

/** What most commands start. */
const PYTHON = ["/bin/sh", "-c", "python3 -c pass"];

export interface BakeOptions {
  readonly details: Details;
  /** For the start and ready commands. By default they run as a sandbox's do. */
  readonly spawn?: SpawnOptions;
  readonly needsGrowing: boolean;
  /** Pins what is captured. */
  readonly lease: Lease;
  readonly signal: AbortSignal;
  /** Gets the start command's output. */
  readonly onLine?: (line: string) => void;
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
  await using booted = await launchForBuild(host, unbooted, signal);
  const guest = await step(booted.start(identity));
  if (options.needsGrowing) await step(guest.growDisk(unbooted.diskMiB * 2 ** 20));
  await step(guest.prepareTemplate());
  // What this reads into the guest's cache is then shared by all of the template's sandboxes.
  await exercise(guest);
  await answered(startAndAwait(guest, details, { ...options.spawn, signal, onLine }), signal, READY_MS_MAX);
  await step(guest.startReclaim());
  await booted.capture({ memory: true, wholeDisk: true, last: true }, (content) => {
    host.store.blobs.pin(lease.id, blobsOf(content));
    captured = { ...content, sharedDiskLayers: content.disk.length };
  });
  const boot = await booted.diskReads();
  await booted[Symbol.asyncDispose]();

  // Compressing the memory takes about as long as the trial, and needs another core.
  const publishing = blobsOf(captured).map((blob) =>
    // Every resume and fork decompresses the template's memory again, and it is stored only once.
    host.store.transfers.publish(blob, signal, captured.memory?.layers.includes(blob) ? "lz4" : "zstd"),
  );
  await using _published = { [Symbol.asyncDispose]: async () => void (await Promise.allSettled(publishing)) };
  for (const work of publishing) work.catch(() => {});

  // A trial start proves that the capture restores, and shows what a start reads.
  await using trial = await launchForBuild(host, captured, signal);
  const restored = await step(trial.start(identity));
  const firstAnswer = await trial.touchedMemory();
  await exercise(restored);
  const trace = { firstAnswer, memory: await trial.touchedMemory(), disk: await trial.diskReads(), boot };
  return { ...captured, traces: [saveTrace(host.store.blobs, lease.id, trace)] };
}
