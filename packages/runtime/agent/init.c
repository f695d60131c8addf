// systemd runs only as PID 1. src/apps/init.ts is the host's half of this.
#include "init.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/reboot.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent.h"

#define INIT_LINK "/run/varve/init"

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
