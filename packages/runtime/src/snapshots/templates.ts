import { createHash } from "node:crypto";
import { availableParallelism } from "node:os";
import type { ImageProgress } from "@varve/oci-lazy";
import pLimit from "p-limit";
import { KeyedQueue } from "../async/keyed-queue.ts";
import { within } from "../async/settle.ts";
import { bake } from "../builds/bake.ts";
import {
  type ImageAccess,
  type ImageContent,
  type ImageRequest,
  imageContent,
  type Shape,
} from "../builds/image-content.ts";
import { inClusterTurn } from "../builds/shared-builds.ts";
import type { Content } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { BASE_IMAGE_VERSION, ensureBaseImage } from "../host/base-image.ts";
import type { CacheOptions } from "../host/cache.ts";
import { newId } from "../ids.ts";
import type { Host } from "../machine/host.ts";
import { whyNotRunnable } from "../machine/launch.ts";
import type { Lease } from "../store/blobs.ts";
import { canonicalName, checkedName } from "../store/names.ts";
import type { SnapshotRecord } from "../store/snapshots.ts";
import { BASE_TEMPLATE, BUILT_IN_RECIPE, hostTag, isBuiltIn } from "./base.ts";
import { type Catalog, snapshotNotFound } from "./catalog.ts";
import { DEFAULT_TEAM, type Details } from "./details.ts";
import type { Publisher } from "./publisher.ts";

const BUILT_IN_WAIT_MS = 45_000;

type Commands = Pick<Details, "startCommand" | "readyCommand">;

export interface PullRequest extends Shape, ImageAccess, Commands {
  /** `docker://REF`, `oci:DIR[:TAG]`, `oci-archive:FILE`, `docker-archive:FILE`, or a bare reference. */
  readonly source: string;
  /** As it is stored, with its team's prefix. */
  readonly name: string;
  readonly signal?: AbortSignal;
  readonly onProgress?: (progress: Pick<ImageProgress, "label"> & Partial<ImageProgress>) => void;
}

/** A template that belongs to no team, and that the server makes when it is first asked for. */
export interface BuiltInTemplate extends Shape, Commands {
  readonly name: string;
  /** When it changes, servers make the template again. */
  readonly version: string | number;
  /** Gives a source, as `pull` takes. It is called only when the template has to be made. */
  image(cache: CacheOptions): Promise<string>;
}

export type Draft = Pick<SnapshotRecord, "team" | "recipe" | "details" | "content">;

interface Parts {
  readonly host: Host;
  readonly catalog: Catalog;
  readonly publisher: Publisher;
  readonly cache: CacheOptions;
}

const BASE: BuiltInTemplate = {
  name: BASE_TEMPLATE,
  version: BASE_IMAGE_VERSION,
  image: async (cache) => `oci:${await ensureBaseImage(cache)}`,
};

export const fingerprintOf = (inputs: unknown): string =>
  createHash("sha256").update(JSON.stringify(inputs)).digest("hex");

export function endNaming({ store, background }: Host, id: string): void {
  background.insist(`remove template ${id} if it has no name`, () => store.snapshots.endNaming(id));
}

/** Makes templates of images, and publishes every template. */
export class Templates {
  readonly #parts: Parts;
  readonly #names = new KeyedQueue();
  readonly #pulls = pLimit(availableParallelism());
  readonly #builtIns = new Map([[BASE.name, BASE]]);
  readonly #making = new Map<string, Promise<SnapshotRecord>>();
  /** The IDs of the built-in templates that were found to be current. */
  readonly #current = new Set<string>();

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  register(template: BuiltInTemplate): void {
    this.#builtIns.set(template.name, template);
  }

  /** Whether `obtain` would make a template of this name. */
  offers(reference: string): boolean {
    return this.#builtIns.has(canonicalName(reference) ?? "");
  }

  /**
   * Finds a template or snapshot, and makes a built-in one that is missing or outdated. Unless the caller is `patient`,
   * it gives up before an SDK would, and the making goes on.
   */
  async obtain(reference: string, { patient = false } = {}): Promise<SnapshotRecord> {
    const { catalog } = this.#parts;
    const found = catalog.known(reference) ?? (await catalog.find(reference));
    if (found && (!isBuiltIn(found) || this.#current.has(found.id))) return found;
    // The API checks access to what a name means, and then asks for that by its ID.
    const builtIn = found
      ? this.#builtIns.values().find(({ name }) => catalog.known(name)?.id === found.id)
      : this.#builtIns.get(canonicalName(reference) ?? "");
    if (!builtIn && found) return found;
    if (!builtIn) throw snapshotNotFound(reference);
    const making =
      this.#making.get(builtIn.name) ?? this.#ensure(builtIn).finally(() => this.#making.delete(builtIn.name));
    this.#making.set(builtIn.name, making);
    const message = `The template "${builtIn.name}" is being built, which happens once and takes some minutes. Try again later, or wait for it with 'varve prepare ${builtIn.name}'.`;
    return patient ? making : within(BUILT_IN_WAIT_MS, making, () => new RuntimeError("UNAVAILABLE", message));
  }

  ensureBase(): Promise<SnapshotRecord> {
    return this.#ensure(BASE);
  }

  imageContent(source: string, request: ImageRequest, lease: Lease): Promise<ImageContent> {
    return imageContent(this.#parts.host, source, request, lease);
  }

  /** The name moves only once the template is published. Pulling an unchanged image again boots nothing. */
  pull(request: PullRequest): Promise<SnapshotRecord> {
    const { team = DEFAULT_TEAM } = request;
    const name = checkedName(request.name);
    const onWait = (): void => request.onProgress?.({ label: "Waiting for another node" });
    const make = (): Promise<SnapshotRecord> => this.#make({ ...request, name, team });
    // A lock's holder never queues, or two nodes' queues could wait for each other.
    return this.#names.run(name, () =>
      this.#pulls(() => inClusterTurn(this.#parts, `pull ${name}`, make, { signal: request.signal, onWait })),
    );
  }

  /** Gives a template, which has no name yet, once the repository has it. */
  async publish(draft: Draft): Promise<SnapshotRecord> {
    const { publisher, host } = this.#parts;
    const { snapshots } = host.store;
    const head = { id: newId(), kind: "template", createdAt: Date.now(), offered: false } as const;
    const template = { ...draft, ...head, durability: "captured" } as const;
    using undo = new DisposableStack();
    snapshots.insertToBeNamed(template);
    undo.defer(() => endNaming(host, head.id));
    await publisher.sync(head.id);
    await publisher.publish(head.id);
    undo.move();
    return { ...template, durability: "published" };
  }

  /** Moves the names to a published template. After a failure they are where they were, and a nameless template is gone. */
  async name(template: SnapshotRecord, names: readonly string[]): Promise<void> {
    const { publisher, host } = this.#parts;
    const { database, snapshots } = host.store;
    const { id } = template;
    if (!snapshots.get(id)) throw snapshotNotFound(id);
    const moving = names.filter((name) => snapshots.bindingsOf(name)[0]?.snapshotId !== id);
    using ending = new DisposableStack();
    ending.defer(() => endNaming(host, id));
    database.transaction(() => {
      for (const name of moving) snapshots.bind(name, id);
    });
    await publisher.publish(id).catch((error) => {
      if (this.#takeBack(id, moving)) throw error;
      // They cannot all move back. So they all stand, and the repository hears of the rest later.
      publisher.enqueue(id);
    });
  }

  drained(): Promise<void> {
    return this.#names.drained();
  }

  /** Unbinds the names, or gives false if one is published already or the disk is full. */
  #takeBack(id: string, names: readonly string[]): boolean {
    const { database, snapshots } = this.#parts.host.store;
    const bindings = snapshots.bindingsTo(id).filter(({ name }) => names.includes(name));
    if (bindings.some(({ published }) => published)) return false;
    try {
      database.transaction(() => {
        for (const binding of bindings) snapshots.unbind(binding);
      });
      return true;
    } catch {
      return false;
    }
  }

  /** Makes the template unless it is current, or someone has given the name to one of their own. */
  #ensure({ name: commonName, version, image, ...rest }: BuiltInTemplate): Promise<SnapshotRecord> {
    const { host, catalog, cache } = this.#parts;
    return this.#names.run(commonName, async () => {
      const recipe = `${BUILT_IN_RECIPE}${commonName}:${version}:${(await host.bootFiles()).fingerprint}`;
      const look = async (): Promise<{ name: string; current?: SnapshotRecord }> => {
        const common = await catalog.find(commonName);
        if (common && !isBuiltIn(common)) return { name: commonName, current: common };
        const ownName = `${commonName}:${hostTag(host.vmm.identity)}`;
        const needsOwn = common && (whyNotRunnable(host, common.content) || catalog.known(ownName));
        const name = needsOwn ? ownName : commonName;
        const found = await catalog.find(name);
        return found?.recipe === recipe && !whyNotRunnable(host, found.content) ? { name, current: found } : { name };
      };
      const make = async (): Promise<SnapshotRecord> => {
        const { name, current } = await look();
        if (current) return current;
        const source = await image(cache);
        cache.report(`building the template "${name}"`);
        return this.#make({ ...rest, source, name }, { recipe, source: commonName });
      };
      const onWait = (): void => cache.report(`waiting for another node to build the template "${commonName}"`);
      const template =
        (await look()).current ?? (await inClusterTurn(this.#parts, `built-in ${commonName}`, make, { onWait }));
      this.#current.add(template.id);
      return template;
    });
  }

  async #make(request: PullRequest, builtIn?: { recipe: string; source: string }): Promise<SnapshotRecord> {
    const { host, catalog } = this.#parts;
    const { source, name, team, startCommand, readyCommand, onProgress } = request;
    const signal = AbortSignal.any([host.background.signal, ...(request.signal ? [request.signal] : [])]);
    using lease = host.store.blobs.lease();
    const { content: unbooted, needsGrowing } = await this.imageContent(source, request, lease);
    const recipe = builtIn?.recipe ?? (await this.#recipeOf(unbooted, [team, startCommand, readyCommand]));
    const current = await catalog.find(name);
    if (current?.recipe === recipe && !whyNotRunnable(host, current.content)) {
      catalog.markUsed(current);
      return current;
    }

    onProgress?.({ label: "Booting" });
    const details = { public: current?.details?.public, startCommand, readyCommand };
    const image = { ...unbooted.image, source: builtIn?.source ?? source };
    const content = await bake(host, { ...unbooted, image }, { details, needsGrowing, lease, signal });
    onProgress?.({ label: "Publishing" });
    const template = await this.publish({ team, recipe, details, content });
    await this.name(template, [name]);
    return template;
  }

  async #recipeOf({ image, disk, cpuCount, memoryMiB, diskMiB }: Content, rest: unknown): Promise<string> {
    const { host } = this.#parts;
    // Layers that stay in a registry are read from that one.
    const origins = disk.map((layer) => host.store.blobs.get(layer).origin);
    const { fingerprint } = await host.bootFiles();
    return fingerprintOf([image.digest, origins, cpuCount, memoryMiB, diskMiB, fingerprint, rest]);
  }
}
