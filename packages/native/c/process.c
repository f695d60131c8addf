// Other processes: descriptors that name them, and their memory.
#include <limits.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "addon.h"

// The kernel moves at most 2 GiB less a page in one call.
#define TRANSFER_BYTES_MAX (1u << 30)

EXPORT(processOpen, 1) {
  pid_t pid = (pid_t)take_integer(call, 1, INT32_MAX);
  return call->failed ? NULL : give_result(call, syscall(SYS_pidfd_open, pid, 0));
}

EXPORT(processSignal, 2) {
  int fd = take_descriptor(call);
  int signal = (int)take_integer(call, 0, NSIG - 1);
  return call->failed ? NULL : give_result(call, syscall(SYS_pidfd_send_signal, fd, signal, NULL, 0));
}

typedef struct {
  pid_t pid;
  Bytes ranges;
  Bytes target;
} MemoryRead;

static int64_t read_batch(pid_t pid, const struct iovec *remote, size_t count, uint8_t *target, size_t length) {
  struct iovec local = {target, length};
  ssize_t result = process_vm_readv(pid, &local, 1, remote, count, 0);
  return result == -1 ? -errno : (size_t)result == length ? 0 : -EFAULT;
}

static int64_t read_memory(void *input) {
  MemoryRead *read = input;
  struct iovec remote[IOV_MAX];
  size_t count = 0, done = 0, batched = 0;
  for (size_t at = 0; at + 2 * sizeof(double) <= read->ranges.length; at += 2 * sizeof(double)) {
    double range[2];
    memcpy(range, read->ranges.data + at, sizeof range);
    if (!(range[0] >= 0 && range[0] < 0x1p53 && range[1] >= 0)) return -EINVAL;
    if (range[1] > (double)(read->target.length - done - batched)) return -EOVERFLOW;
    for (size_t address = (size_t)range[0], left = (size_t)range[1]; left > 0;) {
      size_t length = left < TRANSFER_BYTES_MAX - batched ? left : TRANSFER_BYTES_MAX - batched;
      remote[count++] = (struct iovec){(void *)address, length};
      address += length, left -= length, batched += length;
      if (count < IOV_MAX && batched < TRANSFER_BYTES_MAX) continue;
      int64_t result = read_batch(read->pid, remote, count, read->target.data + done, batched);
      if (result < 0) return result;
      done += batched, batched = 0, count = 0;
    }
  }
  int64_t result = count > 0 ? read_batch(read->pid, remote, count, read->target.data + done, batched) : 0;
  return result < 0 ? result : (int64_t)(done + batched);
}

static MemoryRead take_memory_read(Call *call) {
  MemoryRead read;
  read.pid = (pid_t)take_integer(call, 1, INT32_MAX);
  read.ranges = take_bytes(call);
  read.target = take_bytes(call);
  if (read.ranges.length % (2 * sizeof(double)) != 0) refuse(call, "ranges must be pairs of an address and a length");
  return read;
}

EXPORT(processReadMemoryLater, 3) {
  MemoryRead read = take_memory_read(call);
  return call->failed ? NULL : give_promise(call, read_memory, &read, sizeof read);
}
