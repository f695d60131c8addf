// Network namespaces: making one, and working inside one. A namespace belongs to a thread, which always goes back.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/close_range.h>
#include <linux/if_tun.h>
#include <linux/netlink.h>
#include <net/if.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "addon.h"

#define OWN_NAMESPACE "/proc/thread-self/ns/net"
#define LISTEN_BACKLOG 64

enum { UDP_SERVER, TCP_SERVER, TCP_CLIENT };

typedef struct Task {
  // Empty for the namespace that the process is in.
  char namespace[PATH_MAX];
  int64_t (*run)(const struct Task *task);
  char name[256];
  Bytes input, output;
  int protocol, role;
  struct sockaddr_in address;
} Task;

static int64_t outcome(int64_t result) { return result == -1 ? -errno : result; }

static int64_t closing(int fd, int64_t result) {
  close(fd);
  return result;
}

// A thread left in a guest's namespace would open the server's sockets there.
static int64_t going_back(int home, int64_t result) {
  if (setns(home, CLONE_NEWNET) == -1) abort();
  return closing(home, result);
}

static int64_t run_inside(void *input) {
  const Task *task = input;
  if (task->namespace[0] == '\0') return task->run(task);
  int home = open(OWN_NAMESPACE, O_RDONLY | O_CLOEXEC);
  if (home == -1) return -errno;
  int target = open(task->namespace, O_RDONLY | O_CLOEXEC);
  int64_t entered = target == -1 ? -errno : closing(target, outcome(setns(target, CLONE_NEWNET)));
  return entered < 0 ? closing(home, entered) : going_back(home, task->run(task));
}

static Task take_task(Call *call, int64_t (*run)(const Task *task)) {
  Task task = {.run = run};
  take_string(call, task.namespace, sizeof task.namespace);
  return task;
}

static napi_value later(Call *call, int64_t (*run)(void *input), const Task *task) {
  return call->failed ? NULL : give_promise(call, run, task, sizeof *task);
}

static int64_t create_namespace(void *input) {
  const Task *task = input;
  int home = open(OWN_NAMESPACE, O_RDONLY | O_CLOEXEC);
  if (home == -1) return -errno;
  if (unshare(CLONE_NEWNET) == -1) return closing(home, -errno);
  return going_back(home, outcome(mount(OWN_NAMESPACE, task->namespace, NULL, MS_BIND, NULL)));
}

EXPORT(namespaceCreateLater, 1) {
  Task task = take_task(call, NULL);
  return later(call, create_namespace, &task);
}

static int64_t release_namespace(void *input) {
  return outcome(umount2(((const Task *)input)->namespace, MNT_DETACH | UMOUNT_NOFOLLOW));
}

EXPORT(namespaceReleaseLater, 1) {
  Task task = take_task(call, NULL);
  return later(call, release_namespace, &task);
}

static int64_t create_tap(const Task *task) {
  struct ifreq request = {.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR};
  memcpy(request.ifr_name, task->name, IFNAMSIZ);
  int fd = open("/dev/net/tun", O_RDWR | O_CLOEXEC);
  if (fd == -1) return -errno;
  return closing(fd, outcome(ioctl(fd, TUNSETIFF, &request) == -1 ? -1 : ioctl(fd, TUNSETPERSIST, 1)));
}

EXPORT(namespaceTapLater, 2) {
  Task task = take_task(call, create_tap);
  take_string(call, task.name, IFNAMSIZ);
  return later(call, run_inside, &task);
}

static int64_t write_setting(const Task *task) {
  int fd = open(task->name, O_WRONLY | O_CLOEXEC);
  return fd == -1 ? -errno : closing(fd, outcome(write(fd, task->input.data, task->input.length)));
}

EXPORT(namespaceSettingLater, 3) {
  Task task = take_task(call, write_setting);
  take_string(call, task.name, sizeof task.name);
  task.input = take_bytes(call);
  return later(call, run_inside, &task);
}

static int set_on(int fd, int level, int option) {
  int on = 1;
  return setsockopt(fd, level, option, &on, sizeof on);
}

static int64_t open_netlink(const Task *task) {
  int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, task->protocol);
  if (fd == -1) return -errno;
  return set_on(fd, SOL_NETLINK, NETLINK_CAP_ACK) ? closing(fd, -errno) : fd;
}

EXPORT(namespaceNetlink, 2) {
  Task task = take_task(call, open_netlink);
  task.protocol = (int)take_integer(call, 0, MAX_LINKS - 1);
  return call->failed ? NULL : give_number(call, (double)run_inside(&task));
}

static int64_t open_socket(const Task *task) {
  int fd = socket(AF_INET, (task->role == UDP_SERVER ? SOCK_DGRAM : SOCK_STREAM) | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd == -1) return -errno;
  const struct sockaddr *address = (const struct sockaddr *)&task->address;
  socklen_t length = sizeof task->address;
  bool failed = task->role == TCP_CLIENT   ? connect(fd, address, length) && errno != EINPROGRESS
                : task->role == UDP_SERVER ? bind(fd, address, length)
                                           : set_on(fd, SOL_SOCKET, SO_REUSEADDR) || bind(fd, address, length) ||
                                                 listen(fd, LISTEN_BACKLOG);
  return failed ? closing(fd, -errno) : fd;
}

EXPORT(namespaceSocket, 4) {
  Task task = take_task(call, open_socket);
  task.role = (int)take_integer(call, UDP_SERVER, TCP_CLIENT);
  take_string(call, task.name, INET_ADDRSTRLEN);
  task.address.sin_family = AF_INET;
  task.address.sin_port = htons((uint16_t)take_integer(call, 0, UINT16_MAX));
  if (inet_pton(AF_INET, task.name, &task.address.sin_addr) != 1) refuse(call, "an argument is not an IPv4 address");
  return call->failed ? NULL : give_number(call, (double)run_inside(&task));
}

// Loaded at first use, so that only a server with a network needs the library. It has global state, hence the lock.
static pthread_mutex_t nft_lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
  void *(*ctx_new)(uint32_t flags);
  void (*ctx_free)(void *context);
  int (*ctx_buffer_output)(void *context);
  int (*ctx_buffer_error)(void *context);
  const char *(*ctx_get_output_buffer)(void *context);
  const char *(*ctx_get_error_buffer)(void *context);
  int (*run_cmd_from_buffer)(void *context, const char *commands);
} nft;

static bool load_nftables(void) {
  if (nft.run_cmd_from_buffer) return true;
  void *library = dlopen("libnftables.so.1", RTLD_NOW | RTLD_LOCAL);
#define FIND(name) (nft.name = dlsym(library, "nft_" #name))
  return library && FIND(ctx_new) && FIND(ctx_free) && FIND(ctx_buffer_output) && FIND(ctx_buffer_error) &&
         FIND(ctx_get_output_buffer) && FIND(ctx_get_error_buffer) && FIND(run_cmd_from_buffer);
}

static int64_t run_commands(const Task *task) {
  if (!load_nftables()) return -ENOENT;
  // The library ends the process if it cannot open this socket.
  int probe = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_NETFILTER);
  if (probe == -1) return -errno;
  close(probe);
  void *context = nft.ctx_new(0);
  if (context == NULL) return -ENOMEM;
  int64_t result = -ENOMEM;
  if (nft.ctx_buffer_output(context) == 0 && nft.ctx_buffer_error(context) == 0) {
    result = nft.run_cmd_from_buffer(context, (const char *)task->input.data) != 0;
    const char *text = result ? nft.ctx_get_error_buffer(context) : nft.ctx_get_output_buffer(context);
    snprintf((char *)task->output.data, task->output.length, "%s", text);
  }
  nft.ctx_free(context);
  return result;
}

// The library uses select(), which takes neither a signal nor a descriptor above 1023. So it runs on a thread that has a
// table of descriptors to itself.
static void *run_apart(void *task) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, NULL);
  if (syscall(SYS_close_range, STDERR_FILENO + 1, ~0u, CLOSE_RANGE_UNSHARE) == -1) return (void *)(intptr_t)-errno;
  pthread_mutex_lock(&nft_lock);
  int64_t result = run_commands(task);
  pthread_mutex_unlock(&nft_lock);
  return (void *)(intptr_t)result;
}

static int64_t run_nftables(const Task *task) {
  pthread_t thread;
  void *result = NULL;
  int error = pthread_create(&thread, NULL, run_apart, (void *)task) ?: pthread_join(thread, &result);
  return error ? -error : (intptr_t)result;
}

EXPORT(namespaceNftablesLater, 3) {
  Task task = take_task(call, run_nftables);
  task.input = take_bytes(call);
  task.output = take_bytes(call);
  if (task.input.length == 0 || task.input.data[task.input.length - 1] != '\0') refuse(call, "commands must end in NUL");
  return later(call, run_inside, &task);
}
