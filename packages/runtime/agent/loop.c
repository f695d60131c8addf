// The main thread: waits for descriptors and for one timer, and never blocks on anything else.
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#include "agent.h"

// Found by descriptor, so that an event can never point at something that a worker has freed meanwhile.
static struct watch {
  handler *on_ready;
  void *subject;
  uint32_t events;
} watches[DESCRIPTORS_MAX];

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static int poller, timer;
static int64_t next_tick_ms = INT64_MAX;

void loop_lock(void) { pthread_mutex_lock(&lock); }
void loop_unlock(void) { pthread_mutex_unlock(&lock); }

void loop_watch(int fd, uint32_t events, handler *on_ready, void *subject) {
  struct watch *watch = &watches[fd];
  if (watch->events != events) {
    int operation = !events ? EPOLL_CTL_DEL : watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    epoll_ctl(poller, operation, fd, &(struct epoll_event){.events = events, .data.fd = fd});
  }
  *watch = (struct watch){on_ready, subject, events};
}

void loop_close(int *fd) {
  if (*fd < 0) return;
  loop_watch(*fd, 0, NULL, NULL);
  close(*fd);
  *fd = -1;
}

int64_t loop_now_ms(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

void loop_tick_at(int64_t time_ms) {
  if (time_ms >= next_tick_ms) return;
  next_tick_ms = time_ms;
  struct itimerspec when = {.it_value = {time_ms / 1000, time_ms % 1000 * 1000000}};
  timerfd_settime(timer, TFD_TIMER_ABSTIME, &when, NULL);
}

// Whoever still waits asks for a tick again.
static void tick(void *) {
  uint64_t expirations;
  if (read(timer, &expirations, sizeof expirations) < 0) return;
  next_tick_ms = INT64_MAX;
  int64_t now_ms = loop_now_ms();
  processes_tick(now_ms);
  channel_tick(now_ms);
}

void loop_init(void) {
  poller = epoll_create1(EPOLL_CLOEXEC);
  timer = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
  if (poller < 0 || timer < 0) fail("create", "the event loop");
  loop_watch(timer, EPOLLIN, tick, NULL);
}

void loop_run(void) {
  for (;;) {
    struct epoll_event events[64];
    int count = epoll_wait(poller, events, 64, -1);
    loop_lock();
    for (int index = 0; index < count; index++) {
      struct watch *watch = &watches[events[index].data.fd];
      if (watch->events) watch->on_ready(watch->subject);
    }
    loop_unlock();
  }
}
