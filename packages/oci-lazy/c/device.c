// The I/O manager through which libext2fs reaches a volume's JavaScript functions. Bytes cross in the volume's buffer.
#include <errno.h>
#include <stdio.h>

#include "binding.h"

void device_name(Volume *volume, char name[static 32]) { snprintf(name, 32, "%p", (void *)volume); }

static errcode_t call_device(Volume *volume, napi_ref reference, uint64_t position, size_t length) {
  napi_env env = volume->env;
  napi_handle_scope scope;
  napi_value function, receiver, arguments[2];
  if (napi_open_handle_scope(env, &scope) != napi_ok) return EIO;
  bool failed = napi_get_reference_value(env, reference, &function) || napi_get_undefined(env, &receiver) ||
                napi_create_double(env, (double)position, &arguments[0]) ||
                napi_create_double(env, (double)length, &arguments[1]) ||
                napi_call_function(env, receiver, function, 2, arguments, NULL);
  napi_close_handle_scope(env, scope);
  return failed ? EIO : 0;
}

// A negative count is a number of bytes.
static errcode_t transfer(io_channel channel, uint64_t block, int count, uint8_t *target, const uint8_t *source) {
  Volume *volume = channel->private_data;
  size_t total = count < 0 ? (size_t)-(int64_t)count : (size_t)count * channel->block_size;
  for (size_t done = 0, length; done < total; done += length) {
    length = total - done < volume->capacity ? total - done : volume->capacity;
    if (source) memcpy(volume->bytes, source + done, length);
    uint64_t position = block * channel->block_size + done;
    errcode_t error = call_device(volume, source ? volume->write : volume->read, position, length);
    if (error) return error;
    if (target) memcpy(target + done, volume->bytes, length);
  }
  return 0;
}

static errcode_t read_blocks64(io_channel channel, unsigned long long block, int count, void *data) {
  return transfer(channel, block, count, data, NULL);
}

static errcode_t write_blocks64(io_channel channel, unsigned long long block, int count, const void *data) {
  return transfer(channel, block, count, NULL, data);
}

static errcode_t read_blocks(io_channel channel, unsigned long block, int count, void *data) {
  return read_blocks64(channel, block, count, data);
}

static errcode_t write_blocks(io_channel channel, unsigned long block, int count, const void *data) {
  return write_blocks64(channel, block, count, data);
}

static errcode_t open_device(const char *name, int flags, io_channel *result) {
  (void)flags;
  void *volume;
  if (sscanf(name, "%p", &volume) != 1) return EXT2_ET_BAD_DEVICE_NAME;
  io_channel channel = calloc(1, sizeof *channel);
  if (!channel) return ENOMEM;
  channel->magic = EXT2_ET_MAGIC_IO_CHANNEL;
  channel->manager = &device_manager;
  channel->name = (char *)"image";
  channel->block_size = 1024;
  channel->refcount = 1;
  channel->private_data = volume;
  *result = channel;
  return 0;
}

static errcode_t close_device(io_channel channel) {
  if (--channel->refcount == 0) free(channel);
  return 0;
}

static errcode_t set_block_size(io_channel channel, int size) {
  channel->block_size = size;
  return 0;
}

static errcode_t flush_device(io_channel channel) {
  (void)channel;
  return 0;
}

struct struct_io_manager device_manager = {
    .magic = EXT2_ET_MAGIC_IO_MANAGER,
    .name = "JavaScript device",
    .open = open_device,
    .close = close_device,
    .set_blksize = set_block_size,
    .read_blk = read_blocks,
    .write_blk = write_blocks,
    .flush = flush_device,
    .read_blk64 = read_blocks64,
    .write_blk64 = write_blocks64,
};
