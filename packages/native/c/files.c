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

EXPORT(fileAllocate, 4) {
  int fd = take_descriptor(call);
  int mode = (int)take_integer(call, 0, INT32_MAX);
  int64_t position = take_size(call);
  int64_t length = take_size(call);
  if (call->failed) return NULL;
  return give_result(call, TEMP_FAILURE_RETRY(fallocate(fd, mode, position, length)));
}

EXPORT(fileClose, 1) {
  int fd = take_descriptor(call);
  return call->failed ? NULL : give_result(call, close(fd));
}
