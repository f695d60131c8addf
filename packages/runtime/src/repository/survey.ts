import { TABLE_SUFFIX } from "@varve/oci-lazy";
import pLimit from "p-limit";
import { blobsOf } from "../content.ts";
import {
  digestOfBlobKey,
  imageDocumentSchema,
  keys,
  lastPart,
  parseHoldKey,
  pausedDocumentSchema,
  snapshotDocumentSchema,
} from "./documents.ts";
import type { StoredObject } from "./objects.ts";
import type { Repository } from "./repository.ts";
import { VolumeDocuments } from "./volumes.ts";

const CONCURRENT_READS = 32;

export type RootKind = "template" | "snapshot" | "paused" | "image" | "volume";

/** A document that keeps blobs alive. */
export interface Root {
  readonly key: string;
  readonly kind: RootKind;
  readonly digests: readonly string[];
  readonly usedAt: number;
}

export interface Hold {
  readonly serverId: string;
  readonly digest: string;
}

/** Reads what a repository holds. A document that cannot be understood fails it, as its blobs would look unused. */
export class Survey {
  readonly #repository: Repository;
  readonly #known = new Map<string, Root>();

  constructor(repository: Repository) {
    this.#repository = repository;
  }

  /** The size of each blob, by digest. */
  async blobs(): Promise<Map<string, number>> {
    const objects = (await this.#repository.objects.list("blobs/")).filter(({ key }) => !key.endsWith(TABLE_SUFFIX));
    return new Map(objects.map(({ key, size }) => [digestOfBlobKey(key), size]));
  }

  async holds(): Promise<Hold[]> {
    return (await this.#repository.objects.list("holds/")).map(({ key }) => parseHoldKey(key));
  }

  async roots(): Promise<Root[]> {
    const { objects } = this.#repository;
    const [used, ...folders] = await Promise.all(
      ["used/", "snapshots/", "paused/", "images/"].map((folder) => objects.list(folder)),
    );
    const usedAt = new Map(used.map(({ key, modifiedAt }) => [key, modifiedAt]));
    const roots = await pLimit(CONCURRENT_READS).map(folders.flat(), async (object) => {
      const root =
        this.#known.get(object.key) ?? (await this.#read(object, usedAt.get(keys.used(lastPart(object.key)))));
      // An image's entry may be written again, with another layer.
      if (root && root.kind !== "image") this.#known.set(object.key, root);
      return root;
    });
    const volumes = (await new VolumeDocuments(this.#repository).all()).map(({ id, layers, createdAt }): Root => {
      return { key: keys.volumeId(id), kind: "volume", digests: layers.map(({ digest }) => digest), usedAt: createdAt };
    });
    return [...roots.filter((root) => root !== undefined), ...volumes];
  }

  async #read({ key, modifiedAt }: StoredObject, usedAt = modifiedAt): Promise<Root | undefined> {
    if (key.startsWith("images/")) {
      const image = await this.#repository.read(key, imageDocumentSchema);
      return image && { key, kind: "image", digests: [image.layer.digest], usedAt };
    }
    const document = key.startsWith("paused/")
      ? await this.#repository.read(key, pausedDocumentSchema)
      : await this.#repository.read(key, snapshotDocumentSchema);
    if (!document) return undefined;
    const digests = blobsOf(document.content).map((blob) => blob.digest);
    return { key, kind: "kind" in document ? document.kind : "paused", digests, usedAt };
  }
}
