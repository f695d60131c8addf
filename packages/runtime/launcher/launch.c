// varve-launch NAMESPACE SOCKET... -- PROGRAM [ARGUMENT...]
//
// Prepares a process for a VMM and becomes it. Each SOCKET listens on a descriptor from 10 upwards, and descriptor 3
// is closed once they all do, so the parent connects at once and never polls.
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/if_tun.h>
#include <linux/seccomp.h>
#include <net/if.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

enum { READY_FD = 3, TAP_FD = 9, FIRST_SOCKET_FD = 10 };

static void check(int succeeded, const char *what) {
  if (succeeded) return;
  fprintf(stderr, "varve-launch: %s: %s\n", what, strerror(errno));
  exit(127);
}

static void listen_on(const char *path, int wanted_fd) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  errno = ENAMETOOLONG;
  check(strlen(path) < sizeof address.sun_path, path);
  strcpy(address.sun_path, path);
  int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  check(fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 4) == 0, path);
  check(dup2(fd, wanted_fd) == wanted_fd, "dup2");
}

// When a guest reports free pages, QEMU punches a hole in the memory file even though it maps the file privately. That
// would drop the page cache that all of the snapshot's sandboxes share, and an error would keep QEMU from freeing the
// pages. So the call succeeds and does nothing.
static void skip_fallocate(void) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, arch)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, AUDIT_ARCH_X86_64, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_fallocate, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog program = {.len = sizeof rules / sizeof *rules, .filter = rules};
  check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0, "no_new_privs");
  check(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0, "seccomp");
}

static void enter_network(const char *path) {
  check((*path ? setns(open(path, O_RDONLY | O_CLOEXEC), CLONE_NEWNET) : unshare(CLONE_NEWNET)) == 0, "network");
  struct ifreq request = {.ifr_name = "tap0", .ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
  int fd = open("/dev/net/tun", O_RDWR | O_CLOEXEC);
  check(fd >= 0 && ioctl(fd, TUNSETIFF, &request) == 0 && dup2(fd, TAP_FD) == TAP_FD, "tap0");
}

int main(int argc, char **argv) {
  umask(077);
  int next = 2;
  for (; next < argc && strcmp(argv[next], "--") != 0; next++) listen_on(argv[next], FIRST_SOCKET_FD + next - 2);
  errno = EINVAL;
  check(++next < argc, "no program after --");
  enter_network(argv[1]);
  close(READY_FD);
  // A huge page would make one written byte cost, and be captured as, 2 MiB.
  check(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0, "disabling huge pages");
  skip_fallocate();
  execv(argv[next], argv + next);
  check(0, argv[next]);
}
