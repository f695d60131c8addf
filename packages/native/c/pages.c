// PAGEMAP_SCAN, from Linux 6.7, which older headers lack.
#include <sys/ioctl.h>

#include "addon.h"

enum { PAGE_FILE = 1 << 2, PAGE_PRESENT = 1 << 3, PAGE_SWAPPED = 1 << 4, REGION_BYTES = 24 };

typedef struct {
  uint64_t size, flags, start, end, walk_end, regions, region_count, max_pages;
  uint64_t inverted, required, any_of, reported;
} Scan;

typedef struct {
  int fd;
  Scan scan;
} PageScan;

static int64_t scan_pages(void *input) {
  PageScan *request = input;
  int count = ioctl(request->fd, _IOWR('f', 16, Scan), &request->scan);
  return count < 0 ? -errno : count;
}

EXPORT(pagesScanLater, 4) {
  PageScan request = {.scan = {.size = sizeof(Scan), .any_of = PAGE_PRESENT | PAGE_SWAPPED, .reported = PAGE_FILE}};
  request.fd = take_descriptor(call);
  request.scan.start = (uint64_t)take_size(call);
  request.scan.end = (uint64_t)take_size(call);
  Bytes regions = take_bytes(call);
  request.scan.regions = (uintptr_t)regions.data;
  request.scan.region_count = regions.length / REGION_BYTES;
  return call->failed ? NULL : give_promise(call, scan_pages, &request, sizeof request);
}
