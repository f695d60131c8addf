import { diffStacks, type FileChange, type Layer, type LayerLocation, publishImage } from "@varve/oci-lazy";
import { waitAtMost } from "../async/settle.ts";
import { type ImageAccess, registryAccess } from "../builds/image-content.ts";
import { inClusterTurn } from "../builds/shared-builds.ts";
import { blobsOf } from "../content.ts";
import { describeSnapshot, type SnapshotInfo } from "../info.ts";
import type { Host } from "../machine/host.ts";
import type { WarmPools } from "../machine/pool.ts";
import type { Lease } from "../store/blobs.ts";
import type { SnapshotQuery, SnapshotRecord } from "../store/snapshots.ts";
import { isBuiltIn } from "./base.ts";
import { type Catalog, snapshotNotFound } from "./catalog.ts";
import { LayerCache } from "./layer-cache.ts";
import type { Publisher } from "./publisher.ts";
import type { PullRequest, Templates } from "./templates.ts";

/** A listing waits this long for other servers' changes, and then gives what this one knows. */
const REFRESH_WAIT_MS = 2000;

interface Parts {
  readonly host: Host;
  readonly catalog: Catalog;
  readonly publisher: Publisher;
  readonly pools: WarmPools;
  readonly templates: Templates;
}

export interface LibraryQuery extends Omit<SnapshotQuery, "kind"> {
  readonly kind: SnapshotInfo["kind"];
  readonly name?: string;
}

/** Templates and snapshots. Each is named by its ID or by one of its names. */
export class Library {
  readonly layers: LayerCache;
  readonly #parts: Parts;

  constructor(parts: Parts) {
    this.#parts = parts;
    this.layers = new LayerCache(parts.host, parts.templates);
  }

  async get(reference: string): Promise<SnapshotInfo> {
    return this.#describe(await this.#parts.catalog.get(reference));
  }

  /** Asks only this server's records, which may not yet have what another has just published. */
  known(reference: string): SnapshotInfo | undefined {
    const record = this.#parts.catalog.known(reference);
    return record && this.#describe(record);
  }

  /** Whether the name is that of a built-in template, which a create makes if it is not there yet. */
  isOffered(name: string): boolean {
    return this.#parts.templates.offers(name);
  }

  /** Like `get`, but it makes a built-in template. If that takes long it fails with `UNAVAILABLE`, and goes on. */
  async prepare(reference: string): Promise<SnapshotInfo> {
    return this.#describe(await this.#parts.templates.obtain(reference));
  }

  /** Newest first. */
  async list(query: LibraryQuery): Promise<SnapshotInfo[]> {
    const { host, catalog } = this.#parts;
    if (host.store.shared) await waitAtMost(REFRESH_WAIT_MS, catalog.refresh());
    if (query.name === undefined) return host.store.snapshots.page(query).map((record) => this.#describe(record));
    const named = catalog.known(query.name);
    const matches =
      named?.kind === query.kind &&
      (query.sandboxId ?? named.sandboxId) === named.sandboxId &&
      ((query.team ?? named.team) === named.team || isBuiltIn(named));
    return matches && !query.before ? [this.#describe(named)] : [];
  }

  async pull(request: PullRequest): Promise<SnapshotInfo> {
    return this.#describe(await this.#parts.templates.pull(request));
  }

  /** Sandboxes that were started from it are not affected. */
  async delete(reference: string): Promise<void> {
    const { host, catalog, pools } = this.#parts;
    const { database, snapshots } = host.store;
    const snapshot = await catalog.get(reference);
    const remove = async (): Promise<void> =>
      database.transaction(() => {
        // An earlier holder of the name must not get it back.
        for (const name of snapshots.namesOf(snapshot.id))
          for (const binding of snapshots.bindingsOf(name)) snapshots.unbind(binding);
        snapshots.remove(snapshot);
      });
    await (snapshot.kind === "template" ? inClusterTurn(this.#parts, `snapshot ${snapshot.id}`, remove) : remove());
    await pools.trim();
  }

  /** Lists the files that differ between two disks, without booting either. */
  async *diff(from: string, to: string, signal?: AbortSignal): AsyncGenerator<FileChange> {
    const { blobs } = this.#parts.host.store;
    using lease = blobs.lease();
    const [before, after] = [await this.#open(from, lease), await this.#open(to, lease)];
    const locate = ({ content }: SnapshotRecord): LayerLocation[] => content.disk.map((layer) => blobs.locate(layer));
    yield* diffStacks(locate(before), locate(after), { signal });
  }

  /** Publishes the disk as an overlaybd image at `docker://REF` or `oci:DIR[:TAG]`, and gives its digest. */
  async export(
    reference: string,
    destination: string,
    signal?: AbortSignal,
    access: ImageAccess = {},
  ): Promise<string> {
    const { store, background } = this.#parts.host;
    using lease = store.blobs.lease();
    const { content } = await this.#open(reference, lease);
    const layers: Layer[] = [];
    for (const id of content.disk) {
      await store.blobs.sync([id]);
      await store.transfers.publish(id, background.signal);
      const layer = store.blobs.published(id);
      layers.push({ ...layer, location: store.blobs.locatePublished(layer) });
    }
    const { env, user, workingDir } = content.defaults;
    const config = { env: Object.entries(env).map((pair) => pair.join("=")), user, workingDir };
    return (await publishImage({ layers, config }, destination, { signal, access: registryAccess(access) })).digest;
  }

  async #open(reference: string, lease: Lease): Promise<SnapshotRecord> {
    const { host, catalog } = this.#parts;
    const snapshot = host.store.snapshots.get((await catalog.get(reference)).id);
    if (!snapshot) throw snapshotNotFound(reference);
    host.store.blobs.pin(lease.id, blobsOf(snapshot.content));
    if (!(await host.store.transfers.holdSnapshot(snapshot, host.background.signal))) throw snapshotNotFound(reference);
    return snapshot;
  }

  #describe(record: SnapshotRecord): SnapshotInfo {
    return describeSnapshot(this.#parts.host.store, this.#parts.publisher, record);
  }
}
