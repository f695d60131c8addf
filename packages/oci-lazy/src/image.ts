import type { RetryPolicy } from "@varve/overlaybd/remote";
import type { Layer, LayerStore } from "./layer-store.ts";
import type { LayerOpener } from "./lazy/opener.ts";
import type { RegistryAccess } from "./location.ts";

/** What an image says about the processes that run in it. What it leaves out is empty. */
export interface ImageConfig {
  /** `NAME=value` */
  readonly env: readonly string[];
  readonly user: string;
  readonly workingDir: string;
  readonly entrypoint: readonly string[];
  readonly cmd: readonly string[];
}

export interface ImageProgress {
  /** Such as `Converting layer 2 of 5`. */
  readonly label: string;
  readonly doneBytes: number;
  readonly totalBytes: number;
}

export interface ImageOptions {
  /** `OS/ARCHITECTURE[/VARIANT]`. By default this machine's. */
  readonly platform?: string;
  /** Overrides what the environment says. */
  readonly access?: RegistryAccess;
  /** How long to bear with a registry that fails. */
  readonly retry?: RetryPolicy;
  readonly signal?: AbortSignal;
  readonly onProgress?: (progress: ImageProgress) => void;
}

export interface PrepareOptions extends ImageOptions {
  readonly store: LayerStore;
  /** The least size of a converted file system, in bytes: 64 GiB by default. It grows if the image needs more. */
  readonly diskSize?: number;
  /** The most bytes that one layer's tar may expand to: 128 GiB by default. */
  readonly layerSizeMax?: number;
  /** Copies a registry's overlaybd layers into the store, in place of leaving them to be read lazily. */
  readonly download?: boolean;
  /** Reads remote layers. By default one without a cache. */
  readonly opener?: LayerOpener;
}

/** An image as a stack of overlaybd layers that hold one file system. */
export interface PreparedImage {
  /** Of the source's manifest for the chosen platform. */
  readonly digest: string;
  /** Bottom first. */
  readonly layers: readonly Layer[];
  readonly config: ImageConfig;
  readonly virtualSize: number;
  /** The prefetch trace that is stored with the image, in overlaybd's format. */
  readonly trace?: Uint8Array;
}
