// The processes that hosts have started. They belong to no session, so they outlive every host.
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "agent.h"

#define CHILD_STACK_BYTES 16384
// How long an exit that a reader has seen is remembered, and how many and how much of those that none has.
#define SEEN_EXIT_MS 30000
#define SEEN_EXITS_MAX 128
#define UNSEEN_EXITS_MAX 1024
#define UNSEEN_OUTPUT_MAX (16u << 20)
// As much as an unprivileged process can make a pipe hold.
#define LAST_OUTPUT_MAX (1u << 20)

struct process {
  struct process *next;
  pid_t pid;
  int input, outputs[2];
  int status;
  // Finished means exited with its outputs closed. Impatient means that other holders of them are not waited for.
  bool supervised, exited, finished, impatient, timed_out, has_one_output;
  int64_t deadline_ms, seen_at_ms;
  uint32_t follower;
  struct backlog backlog;
  void *label;
  size_t label_bytes;
};

// Newest first, which settles who has a pid that was used twice.
static struct process *processes;
static int child_signals;

static bool is_forgotten(const struct process *process, int64_t now_ms) {
  return process->seen_at_ms && now_ms - process->seen_at_ms > SEEN_EXIT_MS;
}

static struct process *find(pid_t pid) {
  // A record has no pid until its child exists.
  struct process *process = pid > 0 ? processes : NULL;
  while (process && process->pid != pid) process = process->next;
  return process;
}

static struct process *find_unfinished(pid_t pid) {
  struct process *process = find(pid);
  return process && !process->finished ? process : NULL;
}

static void forget(struct process **link) {
  struct process *process = *link;
  *link = process->next;
  while (backlog_shift(&process->backlog)) continue;
  free(process);
}

static void forget_old_exits(void) {
  int64_t now_ms = loop_now_ms();
  size_t seen = 0, unseen = 0, unseen_cost = 0;
  for (struct process **link = &processes, *process; (process = *link);) {
    bool is_surplus = false;
    if (process->finished && !process->follower) {
      unseen_cost += process->backlog.cost;
      is_surplus = process->seen_at_ms ? ++seen > SEEN_EXITS_MAX || is_forgotten(process, now_ms)
                                       : ++unseen > UNSEEN_EXITS_MAX;
      while (unseen_cost > UNSEEN_OUTPUT_MAX) {
        size_t before = process->backlog.cost;
        backlog_shift(&process->backlog);
        unseen_cost -= before - process->backlog.cost;
      }
    }
    if (is_surplus) forget(link);
    else link = &process->next;
  }
}

static void send_exit(const struct process *process) {
  channel_send_word(FRAME_EXIT, process->timed_out ? EXIT_TIMED_OUT : 0, process->follower, process->status);
}

// Returns what the piece cost, or zero if there was none.
static size_t read_output(struct process *process, int source) {
  static uint8_t bytes[CHUNK_MAX];
  if (process->outputs[source] < 0) return 0;
  ssize_t count = read(process->outputs[source], bytes, sizeof bytes);
  if (count <= 0) {
    if (count == 0 || errno != EAGAIN) loop_close(&process->outputs[source]);
    return 0;
  }
  uint8_t detail = process->has_one_output ? OUTPUT_TERMINAL : source ? OUTPUT_STDERR : OUTPUT_STDOUT;
  struct frame *frame = backlog_add(&process->backlog, detail, bytes, count);
  frame->id = process->follower;
  if (process->follower) channel_send(frame);
  else backlog_trim(&process->backlog);
  return count + BACKLOG_ITEM_COST;
}

static void finish(struct process *process) {
  for (int source = 0; source < 2; source++) {
    for (size_t total = 0, cost; total < LAST_OUTPUT_MAX && (cost = read_output(process, source));) total += cost;
    loop_close(&process->outputs[source]);
  }
  if (process->follower) send_exit(process);
  loop_close(&process->input);
  free(process->label);
  process->finished = true;
}

static void on_output(void *subject);
static void on_error_output(void *subject);

// A follower that falls behind holds the process back. With no follower nothing does.
static void advance(struct process *process) {
  if (!process->supervised || process->finished) return;
  if (process->exited && (process->impatient || (process->outputs[0] < 0 && process->outputs[1] < 0))) {
    finish(process);
    return;
  }
  uint32_t events = process->follower && process->backlog.cost >= BACKLOG_MAX ? 0 : EPOLLIN;
  if (process->outputs[0] >= 0) loop_watch(process->outputs[0], events, on_output, process);
  if (process->outputs[1] >= 0) loop_watch(process->outputs[1], events, on_error_output, process);
}

static void on_output(void *subject) {
  read_output(subject, 0);
  advance(subject);
}

static void on_error_output(void *subject) {
  read_output(subject, 1);
  advance(subject);
}

// Also reaps the orphans, which have no record.
static void reap(void *) {
  struct signalfd_siginfo signal;
  if (read(child_signals, &signal, sizeof signal) < 0) return;
  int status;
  for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    struct process *process = find(pid);
    if (!process || process->exited) continue;
    process->exited = true;
    process->status = status;
    advance(process);
  }
}

long process_fork(int (*child)(void *), void *subject, int clone_flags, const bool *failed) {
  struct process *process = allocate(sizeof *process);
  loop_lock();
  forget_old_exits();
  *process = (struct process){.next = processes, .input = -1, .outputs = {-1, -1}};
  processes = process;
  loop_unlock();

  // The kernel stores the pid before the child runs, so its exit cannot be taken for an orphan's.
  _Alignas(16) uint8_t stack[CHILD_STACK_BYTES];
  int flags = clone_flags | CLONE_VM | CLONE_VFORK | CLONE_PARENT_SETTID | SIGCHLD;
  pid_t pid = clone(child, stack + sizeof stack, flags, subject, &process->pid);
  if (pid > 0 && !*failed) return pid;

  long error = pid < 0 ? -errno : -ECHILD;
  loop_lock();
  struct process **link = &processes;
  while (*link != process) link = &(*link)->next;
  forget(link);
  loop_unlock();
  return error;
}

long process_supervise(pid_t pid, const int fds[3], const void *label, size_t label_bytes) {
  struct process *process = find(pid);
  if (!process || process->supervised) return -ESRCH;
  for (int index = 0; index < 3; index++) {
    descriptor_disown(fds[index]);
    if (fds[index] >= 0) fcntl(fds[index], F_SETFL, O_NONBLOCK);
  }
  process->input = fds[0];
  process->outputs[0] = fds[1];
  process->outputs[1] = fds[2];
  process->has_one_output = fds[2] < 0;
  process->label = memcpy(allocate(label_bytes + 1), label, label_bytes);
  process->label_bytes = label_bytes;
  process->supervised = true;
  advance(process);
  return 0;
}

long process_follow(pid_t pid, uint32_t stream) {
  struct process *process = find(pid);
  if (!process || (process->seen_at_ms && is_forgotten(process, loop_now_ms()))) return -ESRCH;
  if (process->follower) return -EBUSY;
  process->follower = stream;
  backlog_send(&process->backlog, stream);
  if (process->finished) send_exit(process);
  advance(process);
  long dropped_bytes = process->backlog.dropped_bytes;
  process->backlog.dropped_bytes = 0;
  return dropped_bytes;
}

long process_set_deadline(pid_t pid, int64_t after_ms) {
  struct process *process = find_unfinished(pid);
  if (!process) return -ESRCH;
  loop_tick_at(process->deadline_ms = loop_now_ms() + after_ms);
  return 0;
}

static void signal_process(struct process *process, int signal) {
  if (!process->exited) kill(process->pid, signal);
  process->impatient = true;
  advance(process);
}

long process_signal(pid_t pid, int signal) {
  struct process *process = find_unfinished(pid);
  if (!process) return -ESRCH;
  signal_process(process, signal);
  return 0;
}

long process_copy_input(pid_t pid) {
  struct process *process = find_unfinished(pid);
  if (!process) return -ESRCH;
  int fd = fcntl(process->input, F_DUPFD_CLOEXEC, 0);
  return fd < 0 ? -errno : fd;
}

long process_close_input(pid_t pid) {
  struct process *process = find_unfinished(pid);
  if (!process) return -ESRCH;
  loop_close(&process->input);
  return 0;
}

long process_list(struct listed_process *output, size_t capacity_bytes) {
  size_t count = 0;
  for (struct process *process = processes; process; process = process->next) {
    if (!process->supervised || process->finished) continue;
    if ((count + 1) * sizeof *output > capacity_bytes) return -ERANGE;
    output[count++] = (struct listed_process){process->pid, process->label_bytes};
  }
  return count * sizeof *output;
}

long process_label(pid_t pid, void *output, size_t capacity_bytes) {
  struct process *process = find_unfinished(pid);
  if (!process || !process->supervised) return -ESRCH;
  if (process->label_bytes > capacity_bytes) return -ERANGE;
  memcpy(output, process->label, process->label_bytes);
  return process->label_bytes;
}

static void unfollow(struct process *process) {
  process->follower = 0;
  advance(process);
}

// Credit counts the frames that a reader has had. The one after the last piece of output is the exit.
void processes_receive(const struct frame *frame) {
  struct process *process = processes;
  while (process && process->follower != frame->id) process = process->next;
  if (!process || !frame->id) return;
  uint32_t count;
  if (frame->type == FRAME_CLOSE) {
    unfollow(process);
  } else if (frame->type == FRAME_CREDIT && frame->length == sizeof count) {
    memcpy(&count, frame->payload, sizeof count);
    while (count && backlog_shift(&process->backlog)) count--;
    if (count && process->finished && !process->seen_at_ms) process->seen_at_ms = loop_now_ms();
    advance(process);
  }
}

void processes_unfollow_all(void) {
  for (struct process *process = processes; process; process = process->next)
    if (process->follower) unfollow(process);
}

void processes_tick(int64_t now_ms) {
  for (struct process *process = processes; process; process = process->next) {
    if (!process->deadline_ms || process->finished || process->timed_out) continue;
    process->timed_out = process->deadline_ms <= now_ms;
    if (process->timed_out) signal_process(process, SIGKILL);
    else loop_tick_at(process->deadline_ms);
  }
}

void processes_init(void) {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  child_signals = signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC);
  if (child_signals < 0) fail("watch", "child processes");
  loop_watch(child_signals, EPOLLIN, reap, NULL);
}
