// Where an array lies in memory, which JavaScript cannot see.
#include <sys/mman.h>

#include "addon.h"

#define HUGE_PAGE ((uintptr_t)2 << 20)

// Gives the number of bytes up to the next multiple of the alignment.
EXPORT(alignmentGap, 2) {
  Bytes bytes = take_bytes(call);
  uintptr_t alignment = (uintptr_t)take_integer(call, 1, HUGE_PAGE);
  return call->failed ? NULL : give_number(call, (double)((alignment - (uintptr_t)bytes.data % alignment) % alignment));
}

// Only advice: the kernel may have no huge pages to give.
EXPORT(alignmentPreferHugePages, 1) {
  Bytes bytes = take_bytes(call);
  if (!call->failed && (uintptr_t)bytes.data % HUGE_PAGE == 0) madvise(bytes.data, bytes.length & ~(HUGE_PAGE - 1), MADV_HUGEPAGE);
  return NULL;
}
