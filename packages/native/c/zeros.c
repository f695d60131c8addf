// Finds zeros at the speed of memcmp.
#include <string.h>

#include "addon.h"

static bool all_zero(const uint8_t *data, size_t length) {
  return length == 0 || (data[0] == 0 && memcmp(data, data + 1, length - 1) == 0);
}

EXPORT(zerosOnly, 3) {
  Bytes bytes = take_range(call);
  return call->failed ? NULL : give_boolean(call, all_zero(bytes.data, bytes.length));
}

EXPORT(zerosRun, 5) {
  Bytes bytes = take_range(call);
  size_t block = (size_t)take_integer(call, 1, INT32_MAX);
  size_t first = (size_t)take_integer(call, 1, (int64_t)block);
  if (call->failed) return NULL;
  size_t end = first < bytes.length ? first : bytes.length;
  bool zero = all_zero(bytes.data, end);
  while (end < bytes.length) {
    size_t length = block < bytes.length - end ? block : bytes.length - end;
    if (all_zero(bytes.data + end, length) != zero) break;
    end += length;
  }
  return give_number(call, zero ? -(double)end : (double)end);
}
