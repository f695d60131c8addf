// The calls that a batch makes of the agent itself. protocol.h lists their arguments.
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "agent.h"

// Lets the host act on what it has cached of a file, in the same round trip that checks the cache.
static long check_unchanged(const long a[6]) {
  struct stat status;
  if (stat((const char *)a[0], &status)) status = (struct stat){0};
  bool same = (long)status.st_ino == a[1] && status.st_size == a[2] && status.st_ctim.tv_sec == a[3] &&
              status.st_ctim.tv_nsec == a[4];
  return same ? 0 : -ESTALE;
}

static long call_locked(struct session *session, unsigned number, const long a[6]) {
  switch (number) {
  case AGENT_SUPERVISE:
    return process_supervise(a[0], (int[]){a[1], a[2], a[3]}, (const void *)a[4], a[5]);
  case AGENT_FOLLOW:
    return session->ended ? 0 : process_follow(a[0], a[1]);
  case AGENT_DEADLINE:
    return process_set_deadline(a[0], a[1]);
  case AGENT_SIGNAL:
    return process_signal(a[0], a[1]);
  case AGENT_INPUT:
    return process_copy_input(a[0]);
  case AGENT_CLOSE_INPUT:
    return process_close_input(a[0]);
  case AGENT_LIST:
    return process_list((void *)a[0], a[1]);
  case AGENT_LABEL:
    return process_label(a[0], (void *)a[1], a[2]);
  case AGENT_ATTACH:
    return session->ended ? -ENOTCONN : stream_attach(a[0], a[1], a[2]);
  default:
    return -ENOSYS;
  }
}

long call_agent(struct session *session, unsigned number, const long a[6]) {
  // These two reach a file system, and so must not hold the lock.
  if (number == AGENT_UNCHANGED) return check_unchanged(a);
  if (number == AGENT_REAL_PATH)
    return realpath((const char *)a[0], (char *)a[1]) ? (long)strlen((char *)a[1]) : -errno;
  loop_lock();
  long value = call_locked(session, number, a);
  loop_unlock();
  return value;
}
