import type { LayerLocation, PeerStatistics } from "@varve/oci-lazy";
import type { CacheCounts } from "@varve/overlaybd/remote";

export type FrontEnd = "ublk" | "fuse";

/**
 * A disk is served uncached. Memory is read-only, goes through the page cache, and can be mapped. A rack is a disk with
 * no layers, whose bays read as zeros until a drive is attached to them. A drive is a disk with no front end of its own.
 */
export type DeviceKind = "disk" | "memory" | "rack" | "drive";

export interface Bay {
  /** The rack's attachment. */
  readonly rack: string;
  /** From 1 to `BAYS`. The drive starts at this times `BAY_BYTES`. */
  readonly number: number;
}

export interface AttachRequest {
  readonly kind: DeviceKind;
  /** For a drive, and nothing else. */
  readonly bay?: Bay;
  /** Bottom first. May be empty when `size` is given. */
  readonly lowers: readonly LayerLocation[];
  /** The directory of the writable layer, which is made if missing and reopened if not. Without it: read-only. */
  readonly upper?: string;
  /** In bytes. By default the stack's own. */
  readonly size?: number;
  /** By default ublk for a disk or a rack where the kernel has it, and FUSE otherwise. */
  readonly frontEnd?: FrontEnd;
  /** Free text that `list` gives back, by which an owner finds its attachments after a restart. */
  readonly label?: string;
  /** Calls `startTrace` before the device can be read. */
  readonly trace?: boolean;
  /**
   * Reads wait out a remote store's outage, however long, instead of failing at its deadline. So that a killed user can
   * die, a detach of the device's last attachment fails the requests that have waited for a second, even if it is refused.
   */
  readonly patient?: boolean;
  /** Writes wait for space on the host instead of failing, for a user that would pass the error on to a guest. */
  readonly waitsForSpace?: boolean;
}

export interface Attachment {
  /** Names this attachment. Identical read-only stacks have one `path` and an `id` each. A drive has its rack's. */
  readonly id: string;
  readonly path: string;
  readonly kind: DeviceKind;
  readonly bay?: Bay;
  readonly frontEnd: FrontEnd;
  readonly size: number;
  readonly label?: string;
  readonly upper?: string;
  readonly lowers: readonly LayerLocation[];
}

export interface Snapshot {
  /** Nothing was written since the last snapshot, so no file was made and the stack is as it was. */
  readonly empty: boolean;
  /** The stack's lowers from now on. Unless `empty`, the last is the new layer. */
  readonly lowers: readonly LayerLocation[];
}

export interface LayerReplacement {
  /** Adjacent lowers of the attachment, bottom first. */
  readonly run: readonly LayerLocation[];
  /** One layer with the same content. */
  readonly merged: LayerLocation;
}

/** Bytes of a device. */
export type ByteRange = readonly [position: number, length: number];

/** What a device read between `startTrace` and `finishTrace`. */
export interface Trace {
  /** An overlaybd prefetch trace, which holds only for these very layers. */
  readonly trace: Uint8Array;
  /** The first 65,536 ranges, in the order of their first reading. They hold for any stack with the same content. */
  readonly ranges: readonly ByteRange[];
}

/** With neither `trace` nor `ranges`, every byte is fetched. */
export interface WarmRequest {
  /** Bottom first. Local files among them need no fetching, and are skipped. */
  readonly lowers: readonly LayerLocation[];
  /** An overlaybd prefetch trace of these lowers. */
  readonly trace?: Uint8Array;
  /** Up to 65,536 ranges of the stack, the most urgent first. */
  readonly ranges?: readonly ByteRange[];
  /** An attachment whose detaching ends the work early, with success. */
  readonly attachment?: string;
}

export interface DeviceCounts {
  readonly reads: number;
  readonly readBytes: number;
  readonly writes: number;
  readonly writtenBytes: number;
  readonly discards: number;
  readonly flushes: number;
  readonly errors: number;
}

/** Counted since the daemon started. Attachments that share a device share its counts. */
export interface DeviceStatistics extends DeviceCounts {
  readonly id: string;
  /** Why the stack last failed a request. It names the layer and the place. */
  readonly lastError?: string;
}

export interface Statistics {
  /** In milliseconds since the epoch. */
  readonly startedAt: number;
  readonly pid: number;
  readonly residentBytes: number;
  readonly workers: number;
  readonly openLayers: number;
  /** The front ends that this host can serve. */
  readonly frontEnds: readonly FrontEnd[];
  readonly cache: { readonly usedBytes: number; readonly limitBytes: number; readonly counts: CacheCounts };
  /** Only in a cluster. */
  readonly peers?: PeerStatistics;
  readonly devices: readonly DeviceStatistics[];
  /** Of every device since the daemon started, detached ones too. What a rack serves counts as its drives'. */
  readonly totals: Readonly<Record<Exclude<DeviceKind, "rack">, DeviceCounts>>;
}

export interface DaemonOptions {
  /** Holds the daemon's socket, records, log, cache and mounts. Made if missing. */
  readonly directory: string;
  /** The limit of the disk cache for remote layers. By default, what the directory last had, or 20 GiB. */
  readonly cacheBytes?: number;
  /** The threads that serve all devices. By default, what the directory last had, or one for each core up to 8. */
  readonly workers?: number;
}
