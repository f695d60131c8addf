// File system calls that Node lacks.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "addon.h"

EXPORT(fileLock, 2) {
  int fd = take_descriptor(call);
  int operation = (int)take_integer(call, 0, INT32_MAX);
  if (call->failed) return NULL;
  return give_result(call, flock(fd, operation | LOCK_NB));
}

EXPORT(fileSeek, 3) {
  int fd = take_descriptor(call);
  int64_t position = take_size(call);
  int whence = (int)take_integer(call, SEEK_DATA, SEEK_HOLE);
  if (call->failed) return NULL;
  return give_result(call, lseek(fd, position, whence));
}

typedef struct {
  int fd, flags;
  int64_t position, length;
} FileRange;

static FileRange take_file_range(Call *call) {
  FileRange range;
  range.fd = take_descriptor(call);
  range.flags = (int)take_integer(call, 0, INT32_MAX);
  range.position = take_size(call);
  range.length = take_size(call);
  return range;
}

static int64_t allocate(void *input) {
  FileRange *range = input;
  return TEMP_FAILURE_RETRY(fallocate(range->fd, range->flags, range->position, range->length)) == 0 ? 0 : -errno;
}

static int64_t sync_range(void *input) {
  FileRange *range = input;
  return sync_file_range(range->fd, range->position, range->length, (unsigned)range->flags) == 0 ? 0 : -errno;
}

EXPORT(fileAllocate, 4) {
  FileRange range = take_file_range(call);
  return call->failed ? NULL : give_number(call, (double)allocate(&range));
}

EXPORT(fileAllocateLater, 4) {
  FileRange range = take_file_range(call);
  return call->failed ? NULL : give_promise(call, allocate, &range, sizeof range);
}

EXPORT(fileSyncRange, 4) {
  FileRange range = take_file_range(call);
  return call->failed ? NULL : give_promise(call, sync_range, &range, sizeof range);
}

EXPORT(fileAdvise, 4) {
  FileRange range = take_file_range(call);
  if (call->failed) return NULL;
  return give_number(call, -posix_fadvise(range.fd, range.position, range.length, range.flags));
}

EXPORT(fileClose, 1) {
  int fd = take_descriptor(call);
  return call->failed ? NULL : give_result(call, close(fd));
}
