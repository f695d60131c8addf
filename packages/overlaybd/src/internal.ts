// For Varve's own packages, which name this one's exact version. It is no public interface, and changes without notice.
export {
  type ChunkDigests,
  chunksMatch,
  DIGESTS_PER_PAGE,
  digestChunks,
  parseSeal,
  type Seal,
  takesChunkDigests,
} from "./remote/chunk-digests.ts";
export { rangeHeaders, rangeResponse, transientStatus } from "./remote/http.ts";
export { streamRange } from "./remote/remote-blob.ts";
export { isTransient, retry } from "./remote/retry.ts";
export { CHUNK_SIZE } from "./remote/slot-table.ts";
