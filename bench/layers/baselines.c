// The floors that the layer benchmarks are measured against. Each prints operations per second.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>
#include <zstd.h>

#define PAGE 4096

static _Alignas(PAGE) char page[PAGE];

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static int open_file(const char *path, int flags) {
  int fd = open(path, flags, 0600);
  if (fd < 0) err(1, "%s", path);
  return fd;
}

static void *load(const char *path, size_t *size) {
  int fd = open_file(path, O_RDONLY);
  struct stat status;
  if (fstat(fd, &status) != 0) err(1, "%s", path);
  *size = (size_t)status.st_size;
  char *bytes = malloc(*size);
  if (bytes == NULL || read(fd, bytes, *size) != status.st_size) err(1, "%s", path);
  return bytes;
}

// read FILE PLAN: PLAN holds page numbers. decode FILE PLAN: it holds pairs of a frame's position and length.
// append FILE PLAN: one page is appended for each number.
int main(int count, char **arguments) {
  if (count != 4) errx(2, "usage: baselines read|decode|append FILE PLAN");
  size_t size, operations;
  const uint32_t *plan = load(arguments[3], &size);
  operations = size / sizeof *plan;
  double start;
  if (strcmp(arguments[1], "read") == 0) {
    // As the engine opens its layers.
    int fd = open_file(arguments[2], O_RDONLY | O_NOATIME);
    start = now();
    for (size_t i = 0; i < operations; i++) {
      if (pread(fd, page, PAGE, (off_t)plan[i] * PAGE) != PAGE) err(1, "pread");
    }
  } else if (strcmp(arguments[1], "decode") == 0) {
    const char *frames = load(arguments[2], &size);
    ZSTD_DCtx *context = ZSTD_createDCtx();
    operations /= 2;
    start = now();
    for (size_t i = 0; i < operations; i++) {
      if (ZSTD_decompressDCtx(context, page, PAGE, frames + plan[2 * i], plan[2 * i + 1]) != PAGE) errx(1, "bad frame");
    }
  } else {
    int fd = open_file(arguments[2], O_WRONLY | O_CREAT | O_EXCL);
    memset(page, 1, PAGE);
    start = now();
    for (size_t i = 0; i < operations; i++) {
      if (pwrite(fd, page, PAGE, (off_t)i * PAGE) != PAGE) err(1, "pwrite");
    }
  }
  printf("%f\n", (double)operations / (now() - start));
  return 0;
}
