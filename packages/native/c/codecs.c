// zstd and lz4 over runs of independent blocks, each optionally followed by a CRC-32C of its compressed bytes.
#include <lz4.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <zstd.h>

#include "addon.h"
#include "crc32c.h"

enum { CODEC_LZ4 = 1, CODEC_ZSTD = 2 };
enum { BAD_CHECKSUM = -1, BAD_DATA = -2, NO_MEMORY = -3 };
#define NO_CHECKSUM (-1)
#define CHECKSUM_BYTES sizeof(uint32_t)
#define BLOCK_BYTES_MAX (1 << 30)
#define THREADS_MAX 256

// Each thread keeps its decompression context until it ends.
static pthread_key_t decompressor_key;

static void free_decompressor(void *context) { ZSTD_freeDCtx(context); }

__attribute__((constructor)) static void create_key(void) { pthread_key_create(&decompressor_key, free_decompressor); }

// Compressing threads last for one job, so their contexts wait here for the next.
static _Atomic(ZSTD_CCtx *) idle_compressors[THREADS_MAX];

static ZSTD_CCtx *borrow_compressor(void) {
  for (size_t i = 0; i < THREADS_MAX; i++) {
    ZSTD_CCtx *context = atomic_exchange(&idle_compressors[i], NULL);
    if (context) return context;
  }
  return ZSTD_createCCtx();
}

static void return_compressor(ZSTD_CCtx *context) {
  for (size_t i = 0; i < THREADS_MAX && context; i++) context = atomic_exchange(&idle_compressors[i], context);
  ZSTD_freeCCtx(context);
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
  size_t threads, block_size, blocks;
  Bytes source, target, lengths;
  atomic_size_t next_block;
  atomic_bool failed;
} Compression;

static size_t stored_size_max(size_t block_size) { return block_size + (block_size >> 7) + 128; }

// Leaves the block in a slot of its own in the target, so that threads need not wait for each other's lengths.
static bool compress_block(Compression *job, ZSTD_CCtx *context, size_t block) {
  size_t at = block * job->block_size, slot = stored_size_max(job->block_size), capacity = slot - CHECKSUM_BYTES;
  size_t size = job->source.length - at < job->block_size ? job->source.length - at : job->block_size;
  const uint8_t *source = job->source.data + at;
  uint8_t *target = job->target.data + block * slot;
  size_t length = job->codec == CODEC_LZ4
                      ? (size_t)LZ4_compress_default((const char *)source, (char *)target, (int)size, (int)capacity)
                      : ZSTD_compressCCtx(context, target, capacity, source, size, job->level);
  if (length == 0 || length > capacity) return false;
  if (job->seed != NO_CHECKSUM) {
    uint32_t crc = crc32c_update((uint32_t)job->seed, target, length);
    memcpy(target + length, &crc, sizeof crc);
    length += sizeof crc;
  }
  memcpy(job->lengths.data + block * sizeof(uint32_t), &(uint32_t){(uint32_t)length}, sizeof(uint32_t));
  return true;
}

static void *compress_share(void *input) {
  Compression *job = input;
  ZSTD_CCtx *context = borrow_compressor();
  if (context == NULL) job->failed = true;
  for (size_t block; !job->failed && (block = job->next_block++) < job->blocks;) {
    if (!compress_block(job, context, block)) job->failed = true;
  }
  return_compressor(context);
  return NULL;
}

static int64_t compress_blocks(void *input) {
  Compression *job = input;
  // libuv's pool has four threads whatever the machine, and file I/O needs them.
  pthread_t helpers[THREADS_MAX];
  size_t started = 0, used = 0, slot = stored_size_max(job->block_size);
  while (started + 1 < job->threads && pthread_create(&helpers[started], NULL, compress_share, job) == 0) started++;
  compress_share(job);
  while (started > 0) pthread_join(helpers[--started], NULL);
  if (job->failed) return NO_MEMORY;
  for (size_t block = 0; block < job->blocks; block++) {
    uint32_t length;
    memcpy(&length, job->lengths.data + block * sizeof length, sizeof length);
    // JavaScript can reach the lengths meanwhile.
    if (length > slot) return BAD_DATA;
    memmove(job->target.data + used, job->target.data + block * slot, length);
    used += length;
  }
  return (int64_t)used;
}

EXPORT(codecCompressBlocks, 8) {
  Compression job = {0};
  job.codec = (int)take_integer(call, CODEC_LZ4, CODEC_ZSTD);
  job.seed = take_integer(call, NO_CHECKSUM, UINT32_MAX);
  job.level = (int)take_integer(call, 1, ZSTD_maxCLevel());
  job.threads = (size_t)take_integer(call, 1, THREADS_MAX);
  job.block_size = (size_t)take_integer(call, 1, BLOCK_BYTES_MAX);
  job.source = take_bytes(call);
  job.target = take_bytes(call);
  job.lengths = take_bytes(call);
  job.blocks = (job.source.length + job.block_size - 1) / job.block_size;
  if (job.threads > job.blocks) job.threads = job.blocks;
  if (job.lengths.length / sizeof(uint32_t) < job.blocks) refuse(call, "there is no room for every block's length");
  if (job.target.length / stored_size_max(job.block_size) < job.blocks) refuse(call, "there is no room for every block");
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
