// zstd and lz4 over runs of independent blocks, each optionally followed by a CRC-32C of its compressed bytes.
#include <lz4.h>
#include <pthread.h>
#include <string.h>
#include <zstd.h>

#include "addon.h"
#include "crc32c.h"

enum { CODEC_LZ4 = 1, CODEC_ZSTD = 2 };
enum { BAD_CHECKSUM = -1, BAD_DATA = -2, NO_ROOM = -3, NO_MEMORY = -4 };
#define NO_CHECKSUM (-1)
#define CHECKSUM_BYTES sizeof(uint32_t)
#define BLOCK_BYTES_MAX (1 << 30)

// Each thread keeps its zstd contexts until it ends.
static pthread_key_t compressor_key, decompressor_key;

static void free_compressor(void *context) { ZSTD_freeCCtx(context); }

static void free_decompressor(void *context) { ZSTD_freeDCtx(context); }

__attribute__((constructor)) static void create_keys(void) {
  pthread_key_create(&compressor_key, free_compressor);
  pthread_key_create(&decompressor_key, free_decompressor);
}

static int64_t compress_block(int codec, int level, Bytes source, Bytes target) {
  if (codec == CODEC_LZ4) {
    int capacity = target.length < INT32_MAX ? (int)target.length : INT32_MAX;
    int length = LZ4_compress_default((const char *)source.data, (char *)target.data, (int)source.length, capacity);
    return length > 0 ? length : NO_ROOM;
  }
  ZSTD_CCtx *context = pthread_getspecific(compressor_key);
  if (context == NULL) pthread_setspecific(compressor_key, context = ZSTD_createCCtx());
  if (context == NULL) return NO_MEMORY;
  size_t length = ZSTD_compressCCtx(context, target.data, target.length, source.data, source.length, level);
  return ZSTD_isError(length) ? NO_ROOM : (int64_t)length;
}

static int decompress_block(int codec, Bytes source, Bytes target) {
  if (codec == CODEC_LZ4) {
    int length = LZ4_decompress_safe((const char *)source.data, (char *)target.data, (int)source.length, (int)target.length);
    return length == (int)target.length ? 0 : BAD_DATA;
  }
  ZSTD_DCtx *context = pthread_getspecific(decompressor_key);
  if (context == NULL) pthread_setspecific(decompressor_key, context = ZSTD_createDCtx());
  if (context == NULL) return NO_MEMORY;
  return ZSTD_decompressDCtx(context, target.data, target.length, source.data, source.length) == target.length ? 0 : BAD_DATA;
}

typedef struct {
  int codec, level;
  int64_t seed;
  size_t block_size;
  Bytes source, target, lengths;
} Compression;

static int64_t compress_blocks(void *input) {
  Compression *job = input;
  size_t checksum_bytes = job->seed == NO_CHECKSUM ? 0 : CHECKSUM_BYTES, used = 0;
  for (size_t block = 0, at = 0; at < job->source.length; block++, at += job->block_size) {
    size_t left = job->source.length - at;
    if (job->target.length - used < checksum_bytes) return NO_ROOM;
    Bytes source = {job->source.data + at, left < job->block_size ? left : job->block_size};
    Bytes target = {job->target.data + used, job->target.length - used - checksum_bytes};
    int64_t length = compress_block(job->codec, job->level, source, target);
    if (length < 0) return length;
    if (checksum_bytes) {
      uint32_t crc = crc32c_update((uint32_t)job->seed, target.data, (size_t)length);
      memcpy(target.data + length, &crc, sizeof crc);
    }
    uint32_t stored = (uint32_t)((size_t)length + checksum_bytes);
    memcpy(job->lengths.data + block * sizeof stored, &stored, sizeof stored);
    used += stored;
  }
  return (int64_t)used;
}

EXPORT(codecCompressBlocks, 7) {
  Compression job;
  job.codec = (int)take_integer(call, CODEC_LZ4, CODEC_ZSTD);
  job.level = (int)take_integer(call, 1, ZSTD_maxCLevel());
  job.seed = take_integer(call, NO_CHECKSUM, UINT32_MAX);
  job.block_size = (size_t)take_integer(call, 1, BLOCK_BYTES_MAX);
  job.source = take_bytes(call);
  job.target = take_bytes(call);
  job.lengths = take_bytes(call);
  size_t blocks = (job.source.length + job.block_size - 1) / job.block_size;
  if (job.lengths.length / sizeof(uint32_t) < blocks) refuse(call, "there is no room for every block's length");
  return call->failed ? NULL : give_promise(call, compress_blocks, &job, sizeof job);
}

EXPORT(codecDecompressBlock, 8) {
  int codec = (int)take_integer(call, CODEC_LZ4, CODEC_ZSTD);
  int64_t seed = take_integer(call, NO_CHECKSUM, UINT32_MAX);
  Bytes source = take_range(call);
  Bytes target = take_range(call);
  if (source.length > BLOCK_BYTES_MAX || target.length > BLOCK_BYTES_MAX) refuse(call, "a block is at most 1 GiB");
  if (call->failed) return NULL;
  if (seed != NO_CHECKSUM) {
    uint32_t crc;
    if (source.length < sizeof crc) return give_number(call, BAD_CHECKSUM);
    source.length -= sizeof crc;
    memcpy(&crc, source.data + source.length, sizeof crc);
    if (crc != crc32c_update((uint32_t)seed, source.data, source.length)) return give_number(call, BAD_CHECKSUM);
  }
  return give_number(call, decompress_block(codec, source, target));
}
