// Who must close each descriptor that a batch has opened, so that a host that vanishes leaks none.
#include <stdlib.h>
#include <unistd.h>

#include "agent.h"

static struct ownership {
  void *owner;
  bool by_session;
} ownerships[DESCRIPTORS_MAX];
static int highest_owned;

static bool is_tracked(int fd) { return fd >= 0 && fd < DESCRIPTORS_MAX; }

void descriptor_own(int fd, void *owner) {
  if (!is_tracked(fd)) return;
  ownerships[fd] = (struct ownership){owner, false};
  if (fd > highest_owned) highest_owned = fd;
}

void descriptor_keep(int fd, struct session *session) {
  ownerships[fd] = (struct ownership){session, true};
  session->descriptors++;
}

bool descriptor_is_owned_by(int fd, const void *owner) { return is_tracked(fd) && ownerships[fd].owner == owner; }

void descriptor_disown(int fd) {
  if (!is_tracked(fd)) return;
  if (ownerships[fd].by_session) ((struct session *)ownerships[fd].owner)->descriptors--;
  ownerships[fd] = (struct ownership){0};
}

// On a worker, because closing a file can wait for its file system.
static void close_descriptors(void *subject) {
  loop_lock();
  for (int fd = 0; fd <= highest_owned; fd++) {
    if (!descriptor_is_owned_by(fd, subject)) continue;
    descriptor_disown(fd);
    loop_unlock();
    close(fd);
    loop_lock();
  }
  loop_unlock();
  free(subject);
}

struct session *session_begin(void) {
  struct session *session = allocate(sizeof *session);
  *session = (struct session){.references = 1};
  return session;
}

void session_release(struct session *session) {
  if (--session->references) return;
  if (session->descriptors) workers_submit(close_descriptors, session);
  else free(session);
}

void session_end(struct session *session) {
  session->ended = true;
  streams_close_all();
  processes_unfollow_all();
  session_release(session);
}
