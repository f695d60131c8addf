/** Immutable bytes at an offset: a local file, a tar member, a range of a remote blob. */
export interface ByteSource extends AsyncDisposable {
  /** Names the source in errors, so it holds no secret. */
  readonly name: string;
  readonly size: number;

  /**
   * Copies `length` bytes from `position` into `target` at `targetOffset`, if that needs no waiting, and allocates
   * nothing. After `false` the target range holds anything, and `read` gives the bytes or the reason.
   */
  tryRead(position: number, length: number, target: Uint8Array, targetOffset: number): boolean;

  /** Copies all `length` bytes or rejects. */
  read(position: number, length: number, target: Uint8Array, targetOffset: number, signal?: AbortSignal): Promise<void>;

  /**
   * Says that these bytes failed a checksum. A source that keeps copies drops them, and the reader then tries once
   * more.
   */
  invalidate?(position: number, length: number): Promise<void>;
}
