// The C library's heap, in which Node keeps every Buffer.
#include <malloc.h>

#include "addon.h"

static int64_t trim(void *unused) {
  (void)unused;
  return malloc_trim(0);
}

EXPORT(heapTrim, 0) { return give_promise(call, trim, "", 1); }
