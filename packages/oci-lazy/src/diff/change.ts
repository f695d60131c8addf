import type { FileTypeName } from "../ext4/geometry.ts";

export type Aspect = "type" | "content" | "mode" | "owner" | "attributes" | "time";

export interface FileChange {
  /** Absolute. A path that is not UTF-8 has each byte above 127 as `\xNN`. It may hold control characters. */
  readonly path: string;
  readonly change: "added" | "changed" | "removed";
  /** As it is afterwards, or as it was if it is removed. So is `size`, which is 0 for all but regular files. */
  readonly type: FileTypeName;
  readonly size: number;
  /** What differs, if it is changed. `time` is the time of modification. */
  readonly aspects: readonly Aspect[];
}
