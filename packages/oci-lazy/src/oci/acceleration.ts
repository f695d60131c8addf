import { codeOf } from "@varve/native/portable";
import { parseTrace } from "@varve/overlaybd";
import { TarMembers } from "../tar/members.ts";
import { decompressed } from "./compression.ts";
import { type Bytes, collect } from "./content.ts";

const LAYER_SIZE_MAX = 64 * 2 ** 20;
const MEMBER_NAME = "trace";

/** Packs a trace as overlaybd's acceleration layer: a tar of one file. */
export async function accelerationLayer(trace: Uint8Array): Promise<Buffer> {
  const { pack } = await import("tar-stream");
  const archive = pack();
  archive.entry({ name: MEMBER_NAME, mtime: new Date(0) }, Buffer.from(trace));
  archive.finalize();
  return collect(archive as AsyncIterable<Uint8Array>, LAYER_SIZE_MAX, "The trace");
}

/** A trace is only a hint, so one that is damaged, or that is upstream's list of paths, counts as none. */
export async function readTrace(layer: Bytes): Promise<Uint8Array | undefined> {
  try {
    const archive = await collect(decompressed(layer, "The trace"), LAYER_SIZE_MAX, "The trace");
    const member = new TarMembers(archive.length, (position, target) => archive.copy(target, 0, position)).find(
      MEMBER_NAME,
    );
    const trace = member && archive.subarray(member.position, member.position + member.size);
    return trace && parseTrace(trace).length > 0 ? trace : undefined;
  } catch (error) {
    if (/^(OVERLAYBD_CORRUPT|IMAGE_(INVALID|LIMIT|UNSUPPORTED|DIGEST_MISMATCH))$/.test(codeOf(error) ?? ""))
      return undefined;
    throw error;
  }
}
