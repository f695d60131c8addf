// From the initramfs to a whole machine whose root is the image.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent.h"

#define ROOT_DEVICE "/dev/vda"
#define MODULE_IS_COMPRESSED 4
#define DEVICE_POLL_US 2000
#define DEVICE_POLLS_MAX 30000

static void mount_on(const char *path, const char *type, unsigned long flags, const char *options) {
  struct stat status;
  if (lstat(path, &status) == 0 && !S_ISDIR(status.st_mode)) unlink(path);
  mkdir(path, 0755);
  if (mount(type, path, type, flags, options)) fail("mount", path);
}

static int is_visible(const struct dirent *entry) { return entry->d_name[0] != '.'; }

// The kernel hands PID 1 the words of its command line that it does not know.
bool port_is_vsock(void) { return !strcmp(getenv("VARVE_PORT") ?: "", "vsock"); }

// Their names sort in the order of loading.
static void load_modules(void) {
  struct dirent **entries;
  int count = chdir("/modules") ? 0 : scandir(".", &entries, is_visible, alphasort);
  for (int index = 0; index < count; index++) {
    const char *name = entries[index]->d_name;
    int flags = strcmp(strrchr(name, '.') ?: "", ".ko") ? MODULE_IS_COMPRESSED : 0;
    int fd = open(name, O_RDONLY);
    bool is_wanted = port_is_vsock() || !strstr(name, "vsock");
    if (is_wanted && syscall(SYS_finit_module, fd, "", flags) && errno != EEXIST) fail("load the module", name);
    close(fd);
    unlink(name);
  }
}

static void await_device(int *polls, const char *name) {
  errno = ENODEV;
  if (++*polls > DEVICE_POLLS_MAX) fail("find", name);
  usleep(DEVICE_POLL_US);
}

static void enter_image(void) {
  for (int polls = 0; access(ROOT_DEVICE, F_OK);) await_device(&polls, ROOT_DEVICE);
  mkdir("/image", 0755);
  // Access times, lazily zeroed inode tables and prefetched bitmaps would be stored in every snapshot.
  if (mount(ROOT_DEVICE, "/image", "ext4", MS_NOATIME, "noinit_itable,no_prefetch_block_bitmaps"))
    fail("mount", ROOT_DEVICE);
  umount2("/dev", MNT_DETACH);
  if (chdir("/image") || mount(".", "/", NULL, MS_MOVE, NULL) || chroot(".") || chdir("/")) fail("enter", "the image");
}

static void mount_system(void) {
  const unsigned long inert = MS_NOSUID | MS_NODEV | MS_NOEXEC;
  mount_on("/proc", "proc", inert, NULL);
  mount_on("/sys", "sysfs", inert, NULL);
  mount_on("/sys/fs/cgroup", "cgroup2", inert, NULL);
  mount_on("/dev", "devtmpfs", MS_NOSUID, "mode=755");
  mount_on("/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "gid=5,mode=620,ptmxmode=666");
  mount_on("/dev/shm", "tmpfs", MS_NOSUID | MS_NODEV, "mode=1777");
  mount_on("/run", "tmpfs", MS_NOSUID | MS_NODEV, "mode=755");
  if (symlink("/proc/self/fd", "/dev/fd") || symlink("/proc/self/fd/0", "/dev/stdin") ||
      symlink("/proc/self/fd/1", "/dev/stdout") || symlink("/proc/self/fd/2", "/dev/stderr"))
    fail("link", "/dev/fd");
}

static void raise_loopback(void) {
  struct ifreq request = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
  int fd = socket(AF_INET, SOCK_DGRAM, 0);
  if (ioctl(fd, SIOCSIFFLAGS, &request)) fail("bring up", "loopback");
  close(fd);
}

static bool is_our_port(const char *device) {
  char path[512], name[sizeof PORT_NAME + 1] = "";
  snprintf(path, sizeof path, "/sys/class/virtio-ports/%s/name", device);
  int fd = open(path, O_RDONLY);
  if (fd < 0) return false;
  bool matches = read(fd, name, sizeof name - 1) > 0 && !strcmp(name, PORT_NAME "\n");
  close(fd);
  return matches;
}

static int open_port(void) {
  DIR *ports = opendir("/sys/class/virtio-ports");
  if (!ports) fail("list", "the virtio ports");
  int fd = -1;
  for (struct dirent *entry; fd < 0 && (entry = readdir(ports));) {
    char path[512];
    snprintf(path, sizeof path, "/dev/%s", entry->d_name);
    if (is_our_port(entry->d_name)) fd = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
  }
  closedir(ports);
  return fd;
}

// The kernel gives PID 1 no standard descriptors when it has no console.
static void open_fixed_descriptors(void) {
  int fd;
  while ((fd = open("/dev/urandom", O_RDWR)) >= 0 && fd < RANDOM_FD) continue;
  if (fd != RANDOM_FD) fail("open", "/dev/urandom");
  fcntl(fd, F_SETFD, FD_CLOEXEC);
}

int boot(void) {
  mount_on("/dev", "devtmpfs", MS_NOSUID, "mode=755");
  open_fixed_descriptors();
  load_modules();
  enter_image();
  mount_system();
  raise_loopback();
  if (port_is_vsock()) return vsock_listen();
  int channel;
  for (int polls = 0; (channel = open_port()) < 0;) await_device(&polls, "the port " PORT_NAME);
  return channel;
}
