// The guest's first process, which stays PID 1 unless the image has an init to run.
#include <errno.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent.h"
#include "init.h"

// The kernel panics when PID 1 exits, which ends the VM with this line on its console.
void fail(const char *action, const char *subject) {
  dprintf(STDERR_FILENO, "varve-agent: cannot %s %s: %s\n", action, subject, strerror(errno));
  _exit(1);
}

// Memory comes back once the kernel has killed whatever took it, and the agent must outlive that.
void *allocate(size_t bytes) {
  void *memory;
  while (!(memory = malloc(bytes))) usleep(10000);
  return memory;
}

int main(void) {
  if (getpid() != 1) {
    dprintf(STDERR_FILENO, "varve-agent runs only as a guest's first process.\n");
    return 2;
  }
  // Page faults are dear under emulation, so large buffers are reused until the channel falls idle.
  mallopt(M_ARENA_MAX, 1);
  mallopt(M_MMAP_THRESHOLD, 2 * PAYLOAD_MAX);
  mallopt(M_TRIM_THRESHOLD, 4 * PAYLOAD_MAX);

  sigset_t all;
  sigfillset(&all);
  sigprocmask(SIG_SETMASK, &all, NULL);
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS_MAX, 1 << 20});
  umask(022);

  int channel = boot();
  init_make_way();
  // A guest that is busy to the brim must still answer.
  setpriority(PRIO_PROCESS, 0, -20);
  loop_init();
  processes_init();
  channel_init(channel);
  loop_run();
}
