// Files mapped into memory, as ArrayBuffers.
#include <sys/mman.h>
#include <unistd.h>

#include "addon.h"

static const napi_type_tag MAPPING_TAG = {0x3e7a91c45b08d2f6, 0xc419f07b6a52e83d};

EXPORT(mappingCreateFile, 2) {
  char name[64];
  take_string(call, name, sizeof name);
  int64_t size = take_size(call);
  if (call->failed) return NULL;
  int fd = memfd_create(name, MFD_CLOEXEC);
  if (fd == -1 || ftruncate(fd, size) == 0) return give_result(call, fd);
  int error = errno;
  close(fd);
  return give_number(call, -error);
}

static void unmap(napi_env env, void *data, void *length) {
  (void)env;
  munmap(data, (size_t)length);
}

EXPORT(mappingOpen, 4) {
  int fd = take_descriptor(call);
  int64_t position = take_size(call);
  size_t length = (size_t)take_size(call);
  bool writable = take_boolean(call);
  if (call->failed) return NULL;
  void *data = mmap(NULL, length, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, position);
  if (data == MAP_FAILED) return give_number(call, -errno);
  // A child process would otherwise hold the file between its fork and its exec.
  madvise(data, length, MADV_DONTFORK);
  napi_value buffer;
  if (napi_create_external_arraybuffer(call->env, data, length, unmap, (void *)length, &buffer) != napi_ok) {
    munmap(data, length);
    return give_number(call, -ENOMEM);
  }
  napi_type_tag_object(call->env, buffer, &MAPPING_TAG);
  return buffer;
}

// Lets go of the file now. Anonymous pages take its place, so views of the buffer stay safe until it is collected.
EXPORT(mappingClose, 1) {
  napi_value buffer = take_value(call);
  bool is_buffer = false, tagged = false;
  void *data;
  size_t length;
  napi_is_arraybuffer(call->env, buffer, &is_buffer);
  if (is_buffer) napi_check_object_type_tag(call->env, buffer, &MAPPING_TAG, &tagged);
  if (!tagged || napi_get_arraybuffer_info(call->env, buffer, &data, &length) != napi_ok) {
    return refuse(call, "an argument is not a mapping");
  }
  void *result = mmap(data, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
  return give_result(call, result == MAP_FAILED ? -1 : 0);
}
