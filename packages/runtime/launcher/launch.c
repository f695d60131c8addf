// varve-launch STEP... -- PROGRAM [ARGUMENT...]
//
// Takes the steps in order, and becomes the program. src/jail/launcher.ts says what each step does.
//
// Descriptor 3 leads to the server. It gets one line: the program's process ID, or why there is none. The program
// starts only once the server has answered with a byte, so a server that dies meanwhile leaves nothing behind.
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/if_tun.h>
#include <linux/sched.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "filter.h"

#define SERVER_FD 3
#define UID_PLACEHOLDER "@uid@"
// The kernel numbers namespaces upwards from the first, and distributions leave these 2^28 IDs unused.
#define FIRST_NAMESPACE_INODE 0xf0000000u
#define FIRST_UID 0x70000000u

static const char *step_name = "start", *step_subject = "";
static bool announced;
static uid_t uid;

static bool await_server(void) {
  char byte;
  return read(SERVER_FD, &byte, 1) == 1;
}

static void check(bool succeeded) {
  if (succeeded) return;
  dprintf(announced ? STDERR_FILENO : SERVER_FD, "varve-launch: %s %s: %s\n", step_name, step_subject, strerror(errno));
  // A pipe forgets what it holds when its last user goes.
  if (announced) await_server();
  _exit(127);
}

static int open_or_fail(const char *path, int flags) {
  int fd = open(path, flags | O_CLOEXEC, 0600);
  check(fd >= 0);
  return fd;
}

static void hand_on(int fd, const char *number) {
  int wanted = atoi(number);
  check(fd == wanted ? fcntl(fd, F_SETFD, 0) == 0 : dup2(fd, wanted) == wanted && close(fd) == 0);
}

static void make_parents(char *path) {
  for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
    *slash = '\0';
    check(mkdir(path, 0755) == 0 || errno == EEXIST);
    *slash = '/';
  }
}

static void step_open(char **arguments) { hand_on(open_or_fail(arguments[0], O_RDONLY), arguments[1]); }

// Open at both ends, so that writing neither fails nor waits while no server reads.
static void step_pipe(char **arguments) {
  check(mkfifo(arguments[0], 0600) == 0 || errno == EEXIST);
  hand_on(open_or_fail(arguments[0], O_RDWR | O_NONBLOCK), arguments[1]);
}

static void step_listen(char **arguments) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  strncpy(address.sun_path, arguments[0], sizeof address.sun_path - 1);
  int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  check(fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof address) == 0 && listen(fd, 4) == 0);
  hand_on(fd, arguments[1]);
}

// Being born in a cgroup is instant, while moving a process into one waits for a grace period.
static void step_fork(char **arguments) {
  struct clone_args request = {.flags = CLONE_NEWPID, .exit_signal = SIGCHLD};
  if (*arguments[0]) {
    request.flags |= CLONE_INTO_CGROUP;
    request.cgroup = open_or_fail(arguments[0], O_RDONLY | O_DIRECTORY);
  }
  long pid = syscall(SYS_clone3, &request, sizeof request);
  check(pid >= 0);
  if (pid > 0) _exit(dprintf(SERVER_FD, "%ld\n", pid) < 0);
  announced = true;
  // No two living namespaces have one number, even in different containers, and this one lives as long as the VMM.
  struct stat namespace;
  check(stat("/proc/self/ns/pid", &namespace) == 0);
  errno = ERANGE;
  check(namespace.st_ino >= FIRST_NAMESPACE_INODE && namespace.st_ino <= 0xffffffffu);
  uid = FIRST_UID + (namespace.st_ino - FIRST_NAMESPACE_INODE);
}

static void step_write(char **arguments) {
  int fd = open_or_fail(arguments[0], O_WRONLY);
  check(write(fd, arguments[1], strlen(arguments[1])) >= 0 && close(fd) == 0);
}

static void step_network(char **arguments) { check(setns(open_or_fail(arguments[0], O_RDONLY), CLONE_NEWNET) == 0); }

static void step_tap(char **arguments) {
  struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
  strncpy(request.ifr_name, arguments[0], sizeof request.ifr_name - 1);
  int fd = open_or_fail("/dev/net/tun", O_RDWR);
  check(ioctl(fd, TUNSETIFF, &request) == 0 && ioctl(fd, TUNSETOWNER, uid) == 0);
  hand_on(fd, arguments[1]);
}

static void step_root(char **arguments) {
  check(unshare(CLONE_NEWNS) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0);
  check(mount("jail", arguments[0], "tmpfs", MS_NOSUID, arguments[1]) == 0 && chdir(arguments[0]) == 0);
}

static void bind_with(char **arguments, unsigned long flags) {
  struct stat source;
  check(stat(arguments[0], &source) == 0);
  make_parents(arguments[1]);
  check((S_ISDIR(source.st_mode) ? mkdir(arguments[1], 0755) : mknod(arguments[1], S_IFREG, 0)) == 0);
  check(mount(arguments[0], arguments[1], NULL, MS_BIND, NULL) == 0);
  check(mount(NULL, arguments[1], NULL, MS_REMOUNT | MS_BIND | MS_NOSUID | MS_NODEV | flags, NULL) == 0);
}

static void step_show(char **arguments) { bind_with(arguments, MS_RDONLY); }
static void step_lend(char **arguments) { bind_with(arguments, MS_NOEXEC); }

static void make_own(char *path, mode_t mode, dev_t device) {
  make_parents(path);
  check(mknod(path, mode, device) == 0 && chown(path, uid, uid) == 0);
}

static void step_device(char **arguments) {
  struct stat source;
  check(stat(arguments[0], &source) == 0);
  make_own(arguments[1], (source.st_mode & S_IFMT) | 0600, source.st_rdev);
}

static void step_create(char **arguments) { make_own(arguments[0], S_IFREG | 0600, 0); }

static void step_copy(char **arguments) {
  step_create(arguments + 1);
  int source = open_or_fail(arguments[0], O_RDONLY), copy = open_or_fail(arguments[1], O_WRONLY);
  for (ssize_t count; (count = sendfile(copy, source, NULL, 1 << 30));) check(count > 0);
}

static void step_enter(char **arguments) {
  (void)arguments;
  check(syscall(SYS_pivot_root, ".", ".") == 0 && umount2(".", MNT_DETACH) == 0 && chdir("/") == 0);
  for (int capability = 0; prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0;) capability++;
  check(errno == EINVAL && setresgid(uid, uid, uid) == 0 && setresuid(uid, uid, uid) == 0);
}

static void step_small_pages(char **arguments) {
  (void)arguments;
  check(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0);
}

static void step_filter(char **arguments) {
  (void)arguments;
  check(install_filter() == 0);
}

static const struct step {
  const char *name;
  int argument_count;
  void (*take)(char **arguments);
} STEPS[] = {
    {"open", 2, step_open},
    {"pipe", 2, step_pipe},
    {"listen", 2, step_listen},
    {"fork", 1, step_fork},
    {"write", 2, step_write},
    {"network", 1, step_network},
    {"tap", 2, step_tap},
    {"root", 2, step_root},
    {"show", 2, step_show},
    {"lend", 2, step_lend},
    {"device", 2, step_device},
    {"create", 1, step_create},
    {"copy", 2, step_copy},
    {"enter", 0, step_enter},
    {"small-pages", 0, step_small_pages},
    {"filter", 0, step_filter},
    {NULL, 0, NULL},
};

// Gives the words after the step.
static char **take_step(char **words, char **end) {
  const struct step *step = STEPS;
  while (step->name && strcmp(step->name, *words)) step++;
  step_name = *words++;
  errno = EINVAL;
  check(step->name && step->argument_count < end - words);
  step_subject = step->argument_count ? *words : "";
  step->take(words);
  return words + step->argument_count;
}

int main(int argc, char **argv) {
  umask(022);
  // Whatever started the server may have left descriptors open in it.
  check(syscall(SYS_close_range, SERVER_FD + 1, ~0u, 0) == 0);
  check(fcntl(SERVER_FD, F_SETFD, FD_CLOEXEC) == 0 && setgroups(0, NULL) == 0);
  check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  // A core would hold a guest's memory. At 1, unlike 0, none is piped to a crash reporter either.
  struct rlimit core;
  check(getrlimit(RLIMIT_CORE, &core) == 0);
  core.rlim_cur = core.rlim_max = core.rlim_max > 0;
  check(setrlimit(RLIMIT_CORE, &core) == 0);

  char **words = argv + 1, **end = argv + argc;
  while (words < end && strcmp(*words, "--")) words = take_step(words, end);
  errno = EINVAL;
  check(end - words > 1);
  step_name = "run";
  step_subject = *++words;
  char uid_text[16];
  snprintf(uid_text, sizeof uid_text, "%u", uid);
  for (char **word = words; word < end; word++)
    if (!strcmp(*word, UID_PLACEHOLDER)) *word = uid_text;

  if (!announced) dprintf(SERVER_FD, "%d\n", getpid());
  announced = true;
  if (!await_server()) return 1;
  execv(*words, words);
  dprintf(STDERR_FILENO, "varve-launch: run %s: %s\n", *words, strerror(errno));
  return 127;
}
