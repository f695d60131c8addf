import type { LayerLocation } from "@varve/oci-lazy";

export interface StoredObject {
  readonly key: string;
  readonly size: number;
  readonly modifiedAt: number;
}

/**
 * Where a repository's objects lie. An object appears whole or not at all, and a finished write or deletion is durable
 * and seen by every later read and listing. Failures are `RuntimeError`s.
 */
export interface ObjectStore extends Disposable {
  /** Names the store in messages, so it holds no secret. */
  readonly description: string;
  /** Whether the objects outlast this machine. */
  readonly offNode: boolean;

  get(key: string): Promise<Buffer | undefined>;
  has(key: string): Promise<boolean>;
  put(key: string, bytes: Uint8Array): Promise<void>;
  /** Of concurrent callers, exactly one gets true. With `durable: false` a power loss may undo it or leave it empty. */
  putIfAbsent(key: string, bytes: Uint8Array, options?: { readonly durable?: boolean }): Promise<boolean>;
  /** The file must never change afterwards, since the store may link to it. */
  putFile(key: string, path: string, signal?: AbortSignal): Promise<void>;
  /** A missing object is no failure. */
  delete(key: string): Promise<void>;
  /** Every object below `folder`, which ends in a slash, in no order. */
  list(folder: string): Promise<StoredObject[]>;
  /** Removes what writes left that began before `time` and never finished. */
  removeAbandoned(time: number): Promise<void>;
  /** Where the block daemon can read a layer. */
  locate(key: string, layer: { readonly digest: string; readonly size: number }): LayerLocation;
}
