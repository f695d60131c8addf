import type { LayerLocation } from "./location.ts";

/** An overlaybd layer blob. */
export interface Layer {
  readonly digest: string;
  readonly size: number;
  readonly location: LayerLocation;
}

/** A finished layer in a scratch directory, not yet synced. */
export interface LayerFile {
  readonly digest: string;
  readonly size: number;
  readonly path: string;
}

/** Where converted layers are kept. */
export interface LayerStore {
  /**
   * Gives the layer stored under `key`: 64 hex digits that stand for a chain ID and the conversion's parameters.
   *
   * If there is none, the store calls `produce` with an empty directory, takes the file that it leaves there, makes it
   * durable, binds the key, and removes the directory. A rejection binds nothing. Concurrent calls for one key should
   * wait for the first, and run their own `produce` only if that one fails.
   */
  obtain(key: string, produce: (directory: string) => Promise<LayerFile>, signal?: AbortSignal): Promise<Layer>;
}
