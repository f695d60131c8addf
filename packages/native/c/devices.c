// Mounting FUSE, and what else a server of block devices asks of the kernel.
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "addon.h"

EXPORT(deviceMountFuse, 3) {
  char path[PATH_MAX], options[256];
  take_string(call, path, sizeof path);
  take_string(call, options, sizeof options);
  unsigned long flags = MS_NOSUID | MS_NODEV | MS_NOEXEC | MS_NOATIME | (take_boolean(call) ? MS_RDONLY : 0);
  return call->failed ? NULL : give_result(call, mount("varve", path, "fuse.varve", flags, options));
}

// MNT_FORCE aborts a FUSE connection first, so this waits for no server and no user.
static int64_t unmount(void *path) { return umount2(path, MNT_FORCE | MNT_DETACH | UMOUNT_NOFOLLOW) == 0 ? 0 : -errno; }

EXPORT(deviceUnmount, 1) {
  char path[PATH_MAX];
  take_string(call, path, sizeof path);
  return call->failed ? NULL : give_promise(call, unmount, path, sizeof path);
}

static bool holds(int proc, int pid, const struct statx *device) {
  char path[32];
  snprintf(path, sizeof path, "%d/fd", pid);
  int fd = openat(proc, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR *descriptors = fd == -1 ? NULL : fdopendir(fd);
  if (descriptors == NULL) {
    if (fd != -1) close(fd);
    return false;
  }
  bool found = false;
  for (struct dirent *entry; !found && (entry = readdir(descriptors));) {
    struct statx file;
    // Without AT_STATX_DONT_SYNC, a descriptor on a stalled FUSE or NFS mount would stall the search.
    found = statx(fd, entry->d_name, AT_STATX_DONT_SYNC, STATX_TYPE, &file) == 0 && S_ISBLK(file.stx_mode) &&
            file.stx_rdev_major == device->stx_rdev_major && file.stx_rdev_minor == device->stx_rdev_minor;
  }
  closedir(descriptors);
  return found;
}

static int64_t find_opener(void *path) {
  struct statx device;
  if (statx(AT_FDCWD, path, 0, STATX_TYPE, &device) == -1) return -errno;
  DIR *proc = opendir("/proc");
  if (proc == NULL) return -errno;
  int opener = 0;
  for (struct dirent *entry; opener == 0 && (entry = readdir(proc));) {
    int pid = atoi(entry->d_name);
    if (pid > 0 && holds(dirfd(proc), pid, &device)) opener = pid;
  }
  closedir(proc);
  return opener;
}

EXPORT(deviceFindOpener, 1) {
  char path[PATH_MAX];
  take_string(call, path, sizeof path);
  return call->failed ? NULL : give_promise(call, find_opener, path, sizeof path);
}

// How many ranges are asked for ahead of the one that is waited for. Others' reads queue behind no more than these.
#define RANGES_AHEAD 6

typedef struct {
  char path[PATH_MAX];
  Bytes ranges, stop;
} Loading;

static double range_field(const Loading *loading, size_t range, size_t field) {
  double value;
  memcpy(&value, loading->ranges.data + (2 * range + field) * sizeof value, sizeof value);
  return value >= 0 && value < 0x1p53 ? value : 0;
}

static int64_t load_pages(void *input) {
  const Loading *loading = input;
  int fd = open(loading->path, O_RDONLY | O_CLOEXEC);
  if (fd == -1) return -errno;
  posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
  size_t count = loading->ranges.length / (2 * sizeof(double));
  int error = 0;
  for (size_t done = 0, asked = 0; done < count && !error && !__atomic_load_n(loading->stop.data, __ATOMIC_RELAXED); done++) {
    for (; asked < count && asked <= done + RANGES_AHEAD; asked++) {
      posix_fadvise(fd, (off_t)range_field(loading, asked, 0), (off_t)range_field(loading, asked, 1), POSIX_FADV_WILLNEED);
    }
    char byte;
    if (TEMP_FAILURE_RETRY(pread(fd, &byte, 1, (off_t)range_field(loading, done, 0))) == -1) error = errno;
  }
  close(fd);
  return -error;
}

EXPORT(deviceLoadPages, 3) {
  Loading loading;
  take_string(call, loading.path, sizeof loading.path);
  loading.ranges = take_bytes(call);
  loading.stop = take_bytes(call);
  if (loading.stop.length != 1) refuse(call, "one byte is required");
  return call->failed ? NULL : give_promise(call, load_pages, &loading, sizeof loading);
}

EXPORT(deviceBecomeFlusher, 0) { return give_result(call, prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0)); }
