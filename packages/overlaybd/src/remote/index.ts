export type { ByteRange, PrefetchOptions } from "./blob-loader.ts";
export { CacheClient, type CacheLink } from "./cache-link.ts";
export { ChunkCache, type ChunkCacheOptions } from "./chunk-cache.ts";
export { RemoteError, type RemoteErrorCode, TransientError } from "./errors.ts";
export { type HttpBlobOptions, httpBlob } from "./http.ts";
export type { CacheCounts } from "./read-counts.ts";
export { type RangeResponse, type RemoteBlob, uncachedSource } from "./remote-blob.ts";
export type { RetryPolicy } from "./retry.ts";
