// systemd runs only as PID 1. src/apps/init.ts is the host's half of this.
#include "init.h"

#include <fcntl.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/reboot.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent.h"

#define INIT_LINK "/run/varve/init"

static bool is_sheltered;

static bool set_oom_score(const char *score) {
  int fd = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
  if (fd < 0) return false;
  bool written = write(fd, score, strlen(score)) > 0;
  close(fd);
  return written;
}

void init_leave_shelter(void) {
  if (is_sheltered) set_oom_score("0");
}

// All signals are blocked, so the kernel keeps them for this even though it is PID 1.
static void reap_until_told(pid_t agent) {
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGCHLD);
  sigaddset(&awaited, SIGUSR1);
  while (sigwaitinfo(&awaited, NULL) != SIGUSR1)
    for (pid_t pid; (pid = waitpid(-1, NULL, WNOHANG)) > 0;)
      if (pid == agent) _exit(1);
}

// The agent is no longer immune to signals, and a VM without it would hang its callers rather than fail them.
static void end_machine_with_agent(void) {
  int lifeline[2];
  if (pipe2(lifeline, O_CLOEXEC)) fail("create", "a pipe");
  if (fork()) {
    close(lifeline[0]);
    return;
  }
  dup2(lifeline[0], STDIN_FILENO);
  syscall(SYS_close_range, STDERR_FILENO + 1, ~0u, 0);
  for (char byte; read(STDIN_FILENO, &byte, 1);) continue;
  sync();
  reboot(RB_AUTOBOOT);
  _exit(1);
}

void init_make_way(void) {
  if (!getenv("VARVE_INIT")) return;
  pid_t agent = fork();
  if (agent < 0) fail("fork", "the agent");
  if (!agent) {
    // The kernel spares only PID 1 when memory runs out.
    is_sheltered = set_oom_score("-999");
    end_machine_with_agent();
    return;
  }
  syscall(SYS_close_range, STDERR_FILENO + 1, ~0u, 0);
  reap_until_told(agent);

  char path[256] = "";
  if (readlink(INIT_LINK, path, sizeof path - 1) < 0) fail("read", INIT_LINK);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, NULL);
  execve(path, (char *[]){path, NULL}, (char *[]){"TERM=linux", NULL});
  fail("run", path);
}
