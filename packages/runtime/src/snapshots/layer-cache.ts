import type { PeerLayer, PeerQuestion, PeerSettings, PeerStatistics } from "@varve/oci-lazy";
import { within } from "../async/settle.ts";
import { credentialsOf, type RegistryLogin } from "../builds/registry-login.ts";
import { blobsOf } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Host } from "../machine/host.ts";
import { snapshotNotFound } from "./catalog.ts";
import { fingerprintOf, type Templates } from "./templates.ts";

const LISTED_LAYERS_MAX = 2048;
const LISTING_MS = 10_000;
const WARM_WAIT_MS = 45_000;

export interface CachedLayer {
  readonly digest: string;
  readonly size: number;
  readonly cachedBytes: number;
}

export interface WarmRequest {
  readonly image?: string;
  readonly login?: RegistryLogin;
  readonly template?: string;
}

export interface Warmed {
  readonly layers: number;
  readonly bytes: number;
}

/** The layers that this server has near at hand, as its cluster sees them. */
export class LayerCache {
  readonly #host: Host;
  readonly #templates: Templates;
  readonly #warming = new Map<string, Promise<Warmed>>();
  #listing: { readonly at: number; readonly layers: Promise<CachedLayer[]> } | undefined;

  constructor(host: Host, templates: Templates) {
    this.#host = host;
    this.#templates = templates;
  }

  /** Those that save the most fetching come first. The answer may be 10 s old. */
  cached(): Promise<CachedLayer[]> {
    if (!this.#listing || performance.now() - this.#listing.at > LISTING_MS) {
      this.#listing = { at: performance.now(), layers: this.#list() };
    }
    return this.#listing.layers;
  }

  /** A block daemon that is replaced forgets them, so call it again from time to time. */
  setPeers(settings: PeerSettings): Promise<PeerStatistics | undefined> {
    return this.#host.daemon.setPeers(settings);
  }

  /** Gives `undefined` to decline. It reads only this server's repository, and layers that its own records name. */
  async answerPeer({ registry, ...layer }: PeerLayer, question: PeerQuestion): Promise<Buffer | undefined> {
    const { blobs } = this.#host.store;
    const published = registry === undefined ? layer : blobs.inRegistry(registry, layer);
    return published && this.#host.daemon.answerPeer(blobs.locatePublished(published), question);
  }

  /** Converts an image, and fetches all of it and of a template. After 45 s it fails with `UNAVAILABLE`, and goes on. */
  warm(request: WarmRequest): Promise<Warmed> {
    const key = fingerprintOf(request);
    const warming = this.#warming.get(key) ?? this.#warm(request).finally(() => this.#warming.delete(key));
    this.#warming.set(key, warming);
    const late = (): Error => new RuntimeError("UNAVAILABLE", "The layers are still being fetched. Ask again.");
    return within(WARM_WAIT_MS, warming, late);
  }

  async #warm({ image, login, template }: WarmRequest): Promise<Warmed> {
    const { store, daemon, background } = this.#host;
    const { blobs, transfers } = store;
    using lease = blobs.lease();
    const layers = new Set<string>();
    if (image !== undefined) {
      const credentials = await credentialsOf(login, background.signal);
      for (const id of (await this.#templates.imageContent(image, { credentials }, lease)).content.disk) layers.add(id);
    }
    if (template !== undefined) {
      const snapshot = await this.#templates.obtain(template, { patient: true });
      const { content } = snapshot;
      blobs.pin(lease.id, blobsOf(content));
      if (!(await transfers.holdSnapshot(snapshot, background.signal))) throw snapshotNotFound(template);
      for (const id of blobsOf(content)) {
        if (blobs.get(id).kind === "file") await transfers.localFile(id);
        else layers.add(id);
      }
    }
    // Also where this server made the layer: its own file may be evicted, and is not served to peers.
    const lowers = [...layers].map((id) =>
      blobs.get(id).stored ? blobs.locatePublished(blobs.published(id)) : blobs.locate(id),
    );
    // The daemon takes no more at once than a stack can have.
    for (let at = 0; at < lowers.length; at += 255)
      await background.abandonable(daemon.warm({ lowers: lowers.slice(at, at + 255) }));
    this.#listing = undefined;
    return { layers: layers.size, bytes: [...layers].reduce((sum, id) => sum + blobs.bytes(id), 0) };
  }

  async #list(): Promise<CachedLayer[]> {
    const { store, daemon } = this.#host;
    const ids = store.blobs.recentLayers(LISTED_LAYERS_MAX);
    const known = ids.map((id) => ({ ...store.blobs.published(id), location: store.blobs.locate(id) }));
    const counts = await daemon.cachedBytes(known.map(({ location }) => location));
    const layers = known
      .map(({ digest, size, location }, at) => ({
        digest,
        size,
        cachedBytes: location.type === "file" ? size : counts[at],
      }))
      .filter(({ cachedBytes }) => cachedBytes > 0)
      .sort((a, b) => b.cachedBytes - a.cachedBytes);
    return [...Map.groupBy(layers, ({ digest }) => digest).values()].map(([best]) => best);
  }
}
