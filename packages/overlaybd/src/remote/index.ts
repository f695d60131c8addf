export type { ByteRange, PrefetchOptions } from "./blob-loader.ts";
export { CacheClient, type CacheLink } from "./cache-link.ts";
export { ChunkCache, type ChunkCacheOptions } from "./chunk-cache.ts";
export {
  type ChunkDigests,
  chunksMatch,
  DIGESTS_PER_PAGE,
  digestChunks,
  parseSeal,
  type Seal,
  takesChunkDigests,
} from "./chunk-digests.ts";
export { RemoteError, type RemoteErrorCode, TransientError } from "./errors.ts";
export {
  type HttpBlobOptions,
  type HttpResponse,
  httpBlob,
  rangeHeaders,
  rangeResponse,
  transientStatus,
} from "./http.ts";
export type { CacheCounts } from "./read-counts.ts";
export { type RangeResponse, type RemoteBlob, streamRange, uncachedSource } from "./remote-blob.ts";
export { isTransient, type RetryPolicy, retry } from "./retry.ts";
export { CHUNK_SIZE } from "./slot-table.ts";
