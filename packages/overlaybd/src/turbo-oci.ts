import { constants, gunzipSync } from "node:zlib";
import { OverlaybdError } from "./errors.ts";

const MEMBER_NAMES = ["ext4.fs.meta", "erofs.fs.meta", ".turbo.ociv1", "gzip.meta"];
/** Enough to hold the first member's name, and too little to expand into much. */
export const SNIFF_BYTES = 2048;

export function turboOciRefusal(name: string): OverlaybdError {
  return new OverlaybdError(
    "OVERLAYBD_UNSUPPORTED",
    `${name} is a turboOCI layer, which holds no data of its own and is not supported. Convert the original image instead.`,
  );
}

function gunzipStart(head: Buffer): Buffer {
  try {
    return gunzipSync(head, { finishFlush: constants.Z_SYNC_FLUSH });
  } catch {
    return head;
  }
}

/** Whether a blob that starts with `head` is the archive, gzipped or not, in which turboOCI publishes a layer. */
export function isTurboOciArchive(head: Buffer): boolean {
  const tar = head[0] === 0x1f && head[1] === 0x8b ? gunzipStart(head) : head;
  const member = tar.toString("latin1", 0, 100).split("\0", 1)[0].replace(/^\.\//, "");
  return MEMBER_NAMES.includes(member);
}
