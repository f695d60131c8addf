import { createHash } from "node:crypto";
import { availableParallelism, totalmem } from "node:os";
import { type ImageConfig, type ImageProgress, prepareImage } from "@varve/oci-lazy";
import pLimit from "p-limit";
import { KeyedQueue } from "../async/keyed-queue.ts";
import { within } from "../async/settle.ts";
import { blobsOf, type Content } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Guest } from "../guest/index.ts";
import { BASE_IMAGE_VERSION, ensureBaseImage } from "../host/base-image.ts";
import type { CacheOptions } from "../host/cache.ts";
import { newId } from "../ids.ts";
import type { Host } from "../machine/host.ts";
import { launch, whyNotRunnable } from "../machine/launch.ts";
import { LOGIN_SHELL } from "../machine/pool.ts";
import { saveTrace } from "../machine/traces.ts";
import type { Lease } from "../store/blobs.ts";
import { canonicalName, checkedName } from "../store/names.ts";
import type { SnapshotRecord } from "../store/snapshots.ts";
import { BASE_TEMPLATE, isBuiltIn, ownBaseName } from "./base.ts";
import { type Catalog, snapshotNotFound } from "./catalog.ts";
import { ImageLayers } from "./image-layers.ts";
import type { Publisher } from "./publisher.ts";

const DEFAULT_MEMORY_MIB = 1024;
const MEMORY_MIB_MIN = 128;
const CPU_COUNT_MAX = 64;
/** An image's own programs run in these steps, and may never end. */
const STEP_MS = 120_000;

/** What most commands start. */
const PYTHON = ["/bin/sh", "-c", "python3 -c pass"];

export interface PullRequest {
  /** `docker://REF`, `oci:DIR[:TAG]`, `oci-archive:FILE`, `docker-archive:FILE`, or a bare reference. */
  readonly source: string;
  readonly name: string;
  readonly cpuCount?: number;
  readonly memoryMiB?: number;
  readonly diskMiB?: number;
  readonly signal?: AbortSignal;
  readonly onProgress?: (progress: Pick<ImageProgress, "label"> & Partial<ImageProgress>) => void;
}

interface Parts {
  readonly host: Host;
  readonly catalog: Catalog;
  readonly publisher: Publisher;
  readonly cache: CacheOptions;
}

function environmentOf({ env }: ImageConfig): Record<string, string> {
  const pairs = env.filter((pair) => pair.indexOf("=") > 0);
  return Object.fromEntries(pairs.map((pair) => [pair.slice(0, pair.indexOf("=")), pair.slice(pair.indexOf("=") + 1)]));
}

function checkShape(cpuCount: number, memoryMiB: number): void {
  const hostMiB = Math.floor(totalmem() / 2 ** 20);
  if (!Number.isInteger(cpuCount) || cpuCount < 1 || cpuCount > CPU_COUNT_MAX) {
    throw new RuntimeError("BAD_REQUEST", `A template has 1 to ${CPU_COUNT_MAX} CPUs.`);
  }
  if (!Number.isInteger(memoryMiB) || memoryMiB < MEMORY_MIB_MIN || memoryMiB > hostMiB) {
    throw new RuntimeError(
      "BAD_REQUEST",
      `A template has from ${MEMORY_MIB_MIN} MiB of memory to this host's ${hostMiB}.`,
    );
  }
}

/** Makes templates: boots an image once, and captures it. */
export class Templates {
  readonly #parts: Parts;
  readonly #names = new KeyedQueue();
  readonly #builds = pLimit(availableParallelism());

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  /** Finds a template or snapshot, and makes `base` again if it was deleted. */
  async obtain(reference: string): Promise<SnapshotRecord> {
    const found = await this.#parts.catalog.find(reference);
    if (found) return found;
    if (canonicalName(reference) === BASE_TEMPLATE) return this.ensureBase();
    throw snapshotNotFound(reference);
  }

  /** Makes `base` unless it is current, or someone has given the name to an image of their own. */
  ensureBase(): Promise<SnapshotRecord> {
    const { host, catalog, cache } = this.#parts;
    return this.#names.run(BASE_TEMPLATE, async () => {
      const recipe = `${BASE_TEMPLATE}:${BASE_IMAGE_VERSION}:${(await host.bootFiles()).fingerprint}`;
      const common = await catalog.find(BASE_TEMPLATE);
      if (common && !isBuiltIn(common)) return common;
      const ownName = ownBaseName(host.vmm.identity);
      const needsOwn = common && (whyNotRunnable(host, common.content) || catalog.known(ownName));
      const name = needsOwn ? ownName : BASE_TEMPLATE;
      const current = await catalog.find(name);
      if (current?.recipe === recipe && !whyNotRunnable(host, current.content)) return current;
      const source = `oci:${await ensureBaseImage(cache)}`;
      cache.report(`building the template "${name}"`);
      return this.#build({ source, name }, recipe);
    });
  }

  /** The name moves only once the template is published. Pulling an unchanged image again boots nothing. */
  pull(request: PullRequest): Promise<SnapshotRecord> {
    const name = checkedName(request.name);
    return this.#names.run(name, () => this.#builds(() => this.#build({ ...request, name })));
  }

  drained(): Promise<void> {
    return this.#names.drained();
  }

  async #build(request: PullRequest, baseRecipe?: string): Promise<SnapshotRecord> {
    const { host, catalog } = this.#parts;
    // Emulated CPUs spin on each other's locks, and a second one mostly costs.
    const defaultCpus = host.vmm.identity.accelerator === "kvm" ? 2 : 1;
    const { source, name, cpuCount = defaultCpus, memoryMiB = DEFAULT_MEMORY_MIB, diskMiB, onProgress } = request;
    checkShape(cpuCount, memoryMiB);
    const signal = AbortSignal.any([host.background.signal, ...(request.signal ? [request.signal] : [])]);
    signal.throwIfAborted();
    using lease = host.store.blobs.lease();
    const layers = new ImageLayers(host.store, lease, signal);
    const image = await prepareImage(source, {
      store: layers,
      diskSize: diskMiB && diskMiB * 2 ** 20,
      signal,
      onProgress,
    });
    const shape = { cpuCount, memoryMiB, diskMiB: Math.max(diskMiB ?? 0, Math.ceil(image.virtualSize / 2 ** 20)) };

    // Layers that stay in a registry are read from that one.
    const origins = image.layers.flatMap(({ location: at }) =>
      at.type === "registry" ? [at.registry, at.repository] : [],
    );
    const inputs = JSON.stringify([image.digest, origins, shape, (await host.bootFiles()).fingerprint]);
    const recipe = baseRecipe ?? createHash("sha256").update(inputs).digest("hex");
    const current = await catalog.find(name);
    if (current?.recipe === recipe && !whyNotRunnable(host, current.content)) {
      catalog.markUsed(current);
      return current;
    }

    const disk: string[] = [];
    for (const layer of image.layers) disk.push(await layers.blobOf(layer));
    if (image.trace) {
      const lowers = disk.map((layer) => host.store.blobs.locate(layer));
      host.background.run("prefetch an image", () =>
        host.background.abandonable(host.daemon.warm({ lowers, trace: image.trace })),
      );
    }
    const { user, workingDir } = image.config;
    const unbooted = {
      ...shape,
      image: { source: baseRecipe ? BASE_TEMPLATE : source, digest: image.digest },
      defaults: { env: environmentOf(image.config), user, workingDir },
      env: {},
      disk,
      sharedDiskLayers: disk.length,
      traces: [],
    };
    onProgress?.({ label: "Booting" });
    const content = await this.#bootAndCapture(unbooted, image.virtualSize, lease, signal);
    onProgress?.({ label: "Publishing" });
    return await this.#publish(name, recipe, content);
  }

  async #bootAndCapture(unbooted: Content, imageBytes: number, lease: Lease, signal: AbortSignal): Promise<Content> {
    const { host } = this.#parts;
    const identity = { hostname: "template", defaults: unbooted.defaults };
    const step = <T>(work: Promise<T>): Promise<T> =>
      within(STEP_MS, work, () => new RuntimeError("VM_FAILED", "The image's guest stopped answering."), signal);
    // An image need not have the program.
    const exercise = (guest: Guest, argv: string[]): Promise<unknown> => step(guest.run(argv).catch(() => {}));

    let captured = unbooted;
    await using booted = await launch(host, unbooted);
    const guest = await step(booted.start(identity));
    // An image that came as overlaybd has the size that it was converted with.
    if (unbooted.diskMiB * 2 ** 20 > imageBytes) await step(guest.growDisk(unbooted.diskMiB * 2 ** 20));
    await step(guest.prepareTemplate());
    // What this reads into the guest's cache is then shared by all of the template's sandboxes.
    for (const argv of [LOGIN_SHELL, PYTHON]) await exercise(guest, argv);
    await booted.capture({ memory: true, wholeDisk: true, last: true }, (content) => {
      host.store.blobs.pin(lease.id, blobsOf(content));
      captured = { ...content, sharedDiskLayers: content.disk.length };
    });
    const boot = await booted.diskReads();

    // A trial start proves that the capture restores, and shows what a start reads.
    await using trial = await launch(host, captured);
    const restored = await step(trial.start(identity));
    const firstAnswer = await trial.touchedMemory();
    for (const argv of [LOGIN_SHELL, PYTHON]) await exercise(restored, argv);
    const trace = { firstAnswer, memory: await trial.touchedMemory(), disk: await trial.diskReads(), boot };
    return { ...captured, traces: [saveTrace(host.store.blobs, lease.id, trace)] };
  }

  async #publish(name: string, recipe: string, content: Content): Promise<SnapshotRecord> {
    const { publisher, host } = this.#parts;
    const { snapshots } = host.store;
    const id = newId();
    const template = {
      id,
      kind: "template",
      createdAt: Date.now(),
      durability: "captured",
      offered: false,
      recipe,
      content,
    } as const;
    using undo = new DisposableStack();
    snapshots.insert(template);
    undo.defer(() => snapshots.remove(template));
    await publisher.sync(id);
    await publisher.publish(id);
    snapshots.bind(name, id);
    await publisher.publish(id);
    undo.move();
    return { ...template, durability: "published" };
  }
}
