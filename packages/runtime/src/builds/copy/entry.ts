import { RuntimeError } from "../../errors.ts";
import type { Owner } from "../../guest/directories.ts";

const ENTRIES_MAX = 2_000_000;
const BYTES_MAX = 64 * 2 ** 30;

/** One thing to copy. */
export type Entry = Owner & {
  /** Its path where it comes from. */
  readonly origin: string;
  /** Its path below the source that it is part of. Empty for the source itself. */
  readonly path: string;
  readonly mode: number;
  readonly modifiedAt: Date;
} & (
    | { readonly type: "directory" }
    /** `content` must be read before the next entry is asked for. */
    | { readonly type: "file"; readonly size: number; readonly content: AsyncIterable<Uint8Array> | Uint8Array[] }
    /** A hard link's target is the `origin` of an earlier entry. */
    | { readonly type: "symlink" | "hardlink"; readonly target: string }
  );

export const cannotCopy = (reason: string): RuntimeError => new RuntimeError("BAD_REQUEST", reason);

export const shown = (path: string): string => JSON.stringify(path.slice(0, 300));

/** Bounds one COPY, since a small archive can stand for any amount. */
export class Budget {
  #entries = 0;
  #bytes = 0;

  spend(bytes: number): void {
    this.#bytes += bytes;
    if (++this.#entries <= ENTRIES_MAX && this.#bytes <= BYTES_MAX) return;
    throw cannotCopy(`One COPY may have ${ENTRIES_MAX} files and ${BYTES_MAX / 2 ** 30} GiB. Split it.`);
  }
}
