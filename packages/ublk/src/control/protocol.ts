// The control protocol: one JSON object a line, in both directions. docs/devices.md describes it.
import type { LayerLocation, PeerQuestion, PeerSettings, PeerStatistics } from "@varve/oci-lazy";
import type {
  Attachment,
  AttachRequest,
  ByteRange,
  LayerReplacement,
  Snapshot,
  Statistics,
  WarmRequest,
} from "../devices.ts";
import type { Settings } from "./settings.ts";

export const PROTOCOL_VERSION = 1;
export const MESSAGE_BYTES_MAX = 16 << 20;
export const SOCKET_NAME = "control.sock";
export const LOG_NAME = "daemon.log";
/** The status with which a daemon ends if another holds the directory. */
export const EXIT_DIRECTORY_HELD = 75;

interface Identified {
  readonly id: string;
}

type Nothing = Record<string, never>;

export interface Methods {
  /** `hello` and `exit` are answered whatever the version, so that any release can replace any other. */
  hello(params: Nothing): Settings & { readonly pid: number; readonly version: number; readonly release: string };
  exit(params: Nothing): void;
  shutdown(params: Nothing): void;
  attach(params: AttachRequest & Identified): Attachment;
  detach(params: Identified): void;
  list(params: Nothing): Attachment[];
  snapshot(params: Identified & { readonly path: string; readonly operation: string }): Snapshot;
  flush(params: Identified): void;
  deferFlushes(params: Identified & { readonly on: boolean }): void;
  grow(params: Identified & { readonly size: number }): Attachment;
  replaceLowers(params: Identified & LayerReplacement): void;
  startTrace(params: Identified): void;
  finishTrace(params: Identified): { readonly trace: string; readonly ranges: readonly ByteRange[] };
  warm(params: Omit<WarmRequest, "trace"> & { readonly trace?: string }): void;
  /** Gives the device that the client should now read, or null if there is nothing to do. */
  preparePreload(params: Identified & { readonly ranges: readonly ByteRange[] }): { path: string; size: number } | null;
  setPeers(params: PeerSettings): PeerStatistics | null;
  /** Gives base64, or null to decline. */
  answerPeer(params: { readonly location: LayerLocation; readonly question: PeerQuestion }): string | null;
  cachedBytes(params: { readonly layers: readonly LayerLocation[] }): number[];
  statistics(params: Nothing): Statistics;
}

export type Method = keyof Methods;
export type Params<M extends Method> = Parameters<Methods[M]>[0];
export type Result<M extends Method> = ReturnType<Methods[M]>;

export interface Failure {
  readonly code: string;
  readonly message: string;
}

export interface Reply {
  /** The request's. Null if that could not be read, and in the notice that the daemon was shut down. */
  readonly call: number | null;
  readonly result?: unknown;
  readonly error?: Failure;
  readonly notice?: "shutdown";
}

/** A socket's address holds at most 107 bytes, so sockets are named through a descriptor of their directory. */
export function socketAddress(directoryFd: number, name: string): string {
  return `/proc/self/fd/${directoryFd}/${name}`;
}
