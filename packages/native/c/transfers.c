// The reads and writes of the fast path. Each Node-API call costs as much as a tenth of a cached read, so the numbers
// travel in an array that both sides keep, and only the buffer is an argument.
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "addon.h"

typedef struct {
  double fd, position, offset, length, result;
} Transfer;

// Gives NULL after throwing.
static Transfer *take_transfer(napi_env env, napi_callback_info info, Bytes *range) {
  Call call;
  call.env = env, call.next = 0, call.failed = false;
  size_t count = 1;
  Transfer *transfer;
  if (napi_get_cb_info(env, info, &count, call.arguments, NULL, (void **)&transfer) != napi_ok) return NULL;
  Bytes bytes = take_bytes(&call);
  double offset = transfer->offset, length = transfer->length;
  if (!(transfer->fd >= 0 && transfer->fd <= INT32_MAX && transfer->position >= 0 && transfer->position < 0x1p53 &&
        offset >= 0 && length >= 0 && offset + length <= (double)bytes.length)) {
    refuse(&call, "a descriptor, position, offset or length is outside its range");
  }
  if (call.failed) return NULL;
  *range = (Bytes){bytes.data + (size_t)offset, (size_t)length};
  return transfer;
}

static napi_value read_cached(napi_env env, napi_callback_info info) {
  Bytes target;
  Transfer *transfer = take_transfer(env, info, &target);
  if (transfer == NULL) return NULL;
  int fd = (int)transfer->fd;
  off_t position = (off_t)transfer->position;
  struct iovec vector = {target.data, target.length};
  // The C library's wrapper adds two atomic operations, for thread cancellation.
  ssize_t count = syscall(SYS_preadv2, fd, &vector, 1, position, 0L, RWF_NOWAIT);
  // tmpfs, overlayfs and FUSE cannot tell whether a read would wait.
  if (count == -1 && errno == EOPNOTSUPP) count = pread(fd, target.data, target.length, position);
  transfer->result = (double)count;
  return NULL;
}

static napi_value write_fully(napi_env env, napi_callback_info info) {
  Bytes source;
  Transfer *transfer = take_transfer(env, info, &source);
  if (transfer == NULL) return NULL;
  int fd = (int)transfer->fd;
  off_t position = (off_t)transfer->position;
  transfer->result = 0;
  for (size_t done = 0; done < source.length && transfer->result == 0;) {
    ssize_t count = syscall(SYS_pwrite64, fd, source.data + done, source.length - done, position + (off_t)done);
    if (count > 0) done += (size_t)count;
    else if (count == 0 || errno != EINTR) transfer->result = count == 0 ? -EIO : -errno;
  }
  return NULL;
}

static void release_array(napi_env env, void *reference, void *hint) {
  (void)hint;
  napi_delete_reference(env, reference);
}

// Gives the read or the write function, tied to an array over shared memory, which cannot be detached.
EXPORT(transferBind, 2) {
  napi_env env = call->env;
  Bytes numbers = take_bytes(call);
  bool writes = take_boolean(call), detachable = true;
  napi_value memory, function;
  if (!call->failed && napi_get_typedarray_info(env, call->arguments[0], NULL, NULL, NULL, &memory, NULL) == napi_ok) {
    napi_is_arraybuffer(env, memory, &detachable);
  }
  if (detachable || numbers.length != sizeof(Transfer) || (uintptr_t)numbers.data % sizeof(double) != 0) {
    return refuse(call, "five doubles in shared memory are required");
  }
  napi_ref array;
  if (napi_create_function(env, NULL, 0, writes ? write_fully : read_cached, numbers.data, &function) != napi_ok ||
      napi_create_reference(env, call->arguments[0], 1, &array) != napi_ok ||
      napi_add_finalizer(env, function, array, release_array, NULL, NULL) != napi_ok) {
    return NULL;
  }
  return function;
}
