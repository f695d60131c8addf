import { mkdtempDisposable } from "node:fs/promises";
import { join } from "node:path";
import type { Layer, LayerFile, LayerStore } from "@varve/oci-lazy";
import { encodeDocument, imageDocumentSchema, keys, type PublishedBlob } from "../repository/documents.ts";
import type { Lease } from "../store/blobs.ts";
import type { Store } from "../store/store.ts";

/** Keeps converted layers in the repository, so that each is converted once for all images and servers. */
export class ImageLayers implements LayerStore {
  readonly #store: Store;
  readonly #lease: Lease;
  readonly #signal: AbortSignal;
  readonly #prefix: string;
  readonly #ids = new Map<string, string>();

  /**
   * Whatever it gives is pinned by `lease`. A key rests on what an image says of its layers, so a team finds only those
   * that it has itself fetched. Equal layers are still stored once.
   */
  constructor(store: Store, lease: Lease, signal: AbortSignal, team?: string) {
    this.#prefix = team === undefined ? "" : `${team}-`;
    this.#store = store;
    this.#lease = lease;
    this.#signal = signal;
  }

  obtain(chain: string, produce: (directory: string) => Promise<LayerFile>): Promise<Layer> {
    const key = this.#prefix + chain;
    const { blobs, removals, repository } = this.#store;
    return removals.turns.run(keys.image(key), async () => {
      const found = await this.#reuse(keys.image(key));
      await using lock = found ? undefined : await repository.fellows?.lock(`layer ${key}`, { signal: this.#signal });
      const id = found ?? (lock && (await this.#reuse(keys.image(key)))) ?? (await this.#convert(produce));
      const layer = blobs.published(id);
      // Written even when it is there, since its age is how long the layer has gone unused.
      await repository.objects.put(keys.image(key), encodeDocument({ layer }));
      this.#ids.set(layer.digest, id);
      return { ...layer, location: blobs.locate(id) };
    });
  }

  /** Gives the blob of a prepared image's layer. One that came as overlaybd stays in its registry, or is copied in. */
  async blobOf({ digest, size, location }: Layer): Promise<string> {
    const known = this.#ids.get(digest);
    if (known) return known;
    if (location.type === "file") return this.#upload({ digest, size, path: location.path });
    if (location.type !== "registry") throw new Error(`An image's layer cannot come from ${location.type}.`);
    const { registry, repository, access, chunks } = location;
    return importLayer(
      this.#store,
      { digest, size, chunks, origin: { registry, repository, plainHttp: access?.plainHttp } },
      this.#lease,
    );
  }

  async #reuse(key: string): Promise<string | undefined> {
    const entry = await this.#store.repository.read(key, imageDocumentSchema);
    return entry && heldLayer(this.#store, entry.layer, this.#lease, this.#signal);
  }

  async #convert(produce: (directory: string) => Promise<LayerFile>): Promise<string> {
    await using scratch = await mkdtempDisposable(join(this.#store.directory.scratch, "convert-"));
    return await this.#upload(await produce(scratch.path));
  }

  async #upload(file: LayerFile): Promise<string> {
    const id = this.#store.blobs.create("disk", this.#lease.id, { local: false });
    await this.#store.transfers.upload(id, file, this.#signal);
    return id;
  }
}

function importLayer({ database, blobs }: Store, layer: PublishedBlob, lease: Lease): string {
  return database.transaction(() => {
    const id = blobs.import(layer, "disk");
    blobs.pin(lease.id, [id]);
    return id;
  });
}

/** Pins and holds a layer that a cache's entry names, and gives its blob unless the repository has lost it. */
export async function heldLayer(
  store: Store,
  layer: PublishedBlob,
  lease: Lease,
  signal: AbortSignal,
): Promise<string | undefined> {
  const id = importLayer(store, layer, lease);
  const key = keys.blob(layer.digest);
  // Someone may have deleted a damaged blob in order to have it made again.
  return (await store.transfers.hold([id], key, signal)) && (await store.repository.objects.has(key)) ? id : undefined;
}
