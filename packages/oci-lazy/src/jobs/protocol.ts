import type { ImageErrorCode } from "../errors.ts";

/**
 * A job's process gets its request as the first line on this descriptor, and writes `JobMessage`s to it, a line of
 * JSON each. A `read` is answered with exactly its bytes.
 */
export const CHANNEL_FD = 3;

export interface ConvertRequest {
  readonly kind: "convert";
  /** Of the tar that comes on standard input. */
  readonly diffId: string;
  readonly tarSizeMax: number;
  /** Of the file system to make, if there is no layer below. */
  readonly initialGroups: number;
  readonly groupsMin: number;
  readonly uuid: string;
  readonly parentUuid?: string;
  readonly output: string;
}

export interface DiffRequest {
  readonly kind: "diff";
  /** Ascending pairs of a position and a length. Everywhere else, the two devices hold the same bytes. */
  readonly differing: readonly number[];
}

export type JobRequest = ConvertRequest | DiffRequest;

export interface JobStart {
  readonly request: JobRequest;
  /** Of each device that the job may read. */
  readonly deviceSizes: readonly number[];
}

export type JobMessage =
  | { readonly read: { readonly device: number; readonly position: number; readonly length: number } }
  | { readonly output: unknown }
  | { readonly error: { readonly code: ImageErrorCode; readonly message: string } }
  | { readonly done: true };
