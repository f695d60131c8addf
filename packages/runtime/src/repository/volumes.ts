// A volume's document changes, so it is a sequence of objects of which the highest counts. Creating the next one is a
// compare-and-swap that needs only `putIfAbsent`. An empty object says that the volume was deleted.
import pLimit from "p-limit";
import { z } from "zod";
import { ID_PATTERN } from "../ids.ts";
import {
  decodeDocument,
  encodeDocument,
  keys,
  lastPart,
  publishedBlobSchema,
  REPOSITORY_VERSION,
} from "./documents.ts";
import type { StoredObject } from "./objects.ts";
import type { Repository } from "./repository.ts";

const CONCURRENT_READS = 32;

const pointerSchema = z.object({ version: z.literal(REPOSITORY_VERSION), team: z.string(), name: z.string() });

const documentSchema = pointerSchema.extend({
  id: z.string(),
  token: z.string(),
  createdAt: z.number(),
  sizeMiB: z.int().min(1),
  layers: z.array(publishedBlobSchema).min(1),
  /** Counts the writers that it has had. */
  generation: z.int(),
  /** The sandboxes, running or paused, that have it mounted, and the server that last ran each. */
  holders: z.array(z.object({ sandboxId: z.string(), server: z.string(), readOnly: z.boolean() })),
  /** The one server that may publish layers, and may have some that are not here yet. */
  openOn: z.string().optional(),
});

export type VolumeDocument = Omit<z.infer<typeof documentSchema>, "version">;

export interface VolumeName {
  readonly team: string;
  readonly name: string;
}

export const isVolumeName = (name: string): boolean => /^[\w-]{1,128}$/.test(name);

/** What a name meant at one moment. */
export interface VolumeVersion extends VolumeName {
  /** Zero if it never meant anything. */
  readonly sequence: number;
  readonly document?: VolumeDocument;
}

const sequenceOf = ({ key }: StoredObject): number => Number(lastPart(key));
const highest = (objects: readonly StoredObject[]): StoredObject | undefined =>
  objects.toSorted((a, b) => sequenceOf(b) - sequenceOf(a))[0];

export const versionKey = ({ team, name, sequence }: VolumeVersion): string => keys.volume(team, name, sequence);

export class VolumeDocuments {
  readonly #repository: Repository;

  constructor(repository: Repository) {
    this.#repository = repository;
  }

  async byName({ team, name }: VolumeName, listed?: readonly StoredObject[]): Promise<VolumeVersion> {
    const { objects } = this.#repository;
    const latest = highest(listed ?? (await objects.list(keys.volumeFolder(team, name))));
    if (!latest?.size) return { team, name, sequence: latest ? sequenceOf(latest) : 0 };
    const bytes = await objects.get(latest.key);
    if (!bytes) return this.byName({ team, name });
    const document = decodeDocument(documentSchema, bytes, `${objects.description}/${latest.key}`);
    return { team, name, sequence: sequenceOf(latest), document };
  }

  /** Without a document if the volume does not exist. */
  async byId(id: string): Promise<VolumeVersion> {
    const pointer = ID_PATTERN.test(id) ? await this.#repository.read(keys.volumeId(id), pointerSchema) : undefined;
    const version = pointer && (await this.byName(pointer));
    return version?.document?.id === id ? version : { team: "", name: "", sequence: 0 };
  }

  async all(team?: string): Promise<VolumeDocument[]> {
    const objects = await this.#repository.objects.list(team === undefined ? "volumes/" : `volumes/${team}/`);
    const folders = Map.groupBy(objects, ({ key }) => key.slice(0, key.lastIndexOf("/")));
    const versions = await pLimit(CONCURRENT_READS).map([...folders], ([folder, listed]) => {
      const [, team, name] = folder.split("/");
      return this.byName({ team, name }, listed);
    });
    return versions.flatMap((version) => version.document ?? []);
  }

  /**
   * Writes the version after `before`: with no document, a deletion. After false, read again: another server was
   * quicker, or has already built on this one.
   */
  async replace(before: VolumeVersion, document: VolumeDocument | undefined): Promise<boolean> {
    const { objects } = this.#repository;
    const { team, name } = before;
    const sequence = before.sequence + 1;
    const key = keys.volume(team, name, sequence);
    if (document && !before.document) await objects.put(keys.volumeId(document.id), encodeDocument({ team, name }));
    if (!(await objects.putIfAbsent(key, document ? encodeDocument(document) : new Uint8Array()))) return false;
    // Old versions are deleted, so the key may have been free only because the sequence is far past it.
    const present = await objects.list(keys.volumeFolder(team, name));
    if (highest(present)?.key !== key) return false;
    if (before.sequence > 0 && !present.some((object) => sequenceOf(object) === before.sequence)) {
      await objects.delete(key);
      return false;
    }
    const obsolete = present.map((object) => object.key).filter((other) => other !== key);
    if (!document && before.document) obsolete.push(keys.volumeId(before.document.id));
    // What stays is deleted by the next writer or collector.
    await Promise.allSettled(obsolete.map((other) => objects.delete(other)));
    return true;
  }

  /** Deletes what volumes left that were deleted, or whose creation failed, before `time`. */
  async sweep(time: number): Promise<void> {
    const { objects } = this.#repository;
    const pointers = (await objects.list("volume-ids/")).filter(({ modifiedAt }) => modifiedAt < time);
    const living = new Set((await this.all()).map(({ id }) => id));
    for (const { key } of pointers) if (!living.has(lastPart(key))) await objects.delete(key);
    const versions = await objects.list("volumes/");
    for (const group of Map.groupBy(versions, ({ key }) => key.slice(0, key.lastIndexOf("/"))).values()) {
      const latest = highest(group);
      if (!latest || latest.size > 0 || latest.modifiedAt >= time) continue;
      // Lowest first, or an older version would count again.
      for (const { key } of group.sort((a, b) => sequenceOf(a) - sequenceOf(b))) await objects.delete(key);
    }
  }
}
