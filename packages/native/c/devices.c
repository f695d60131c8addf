// Mounting FUSE, and what else a server of block devices asks of the kernel.
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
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

EXPORT(deviceBecomeFlusher, 0) { return give_result(call, prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0)); }
