// Threads for whatever may block: a slow disk, a frozen one, or a file system whose server is gone.
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>

#include "agent.h"

#define WORKERS_MAX 256
#define STACK_BYTES (128 << 10)

struct job {
  struct job *next;
  handler *run;
  void *subject;
};

static struct job *first, *last;
static sem_t waiting;
static unsigned workers, unfinished_jobs;

static _Noreturn void *work(void *) {
  for (;;) {
    if (sem_wait(&waiting)) continue;
    loop_lock();
    struct job *job = first;
    first = job->next;
    loop_unlock();
    job->run(job->subject);
    free(job);
    __atomic_fetch_sub(&unfinished_jobs, 1, __ATOMIC_RELAXED);
  }
}

// If no thread can be had, as under a fork bomb, the job waits for one that exists.
static void add_worker(void) {
  if (!workers) sem_init(&waiting, 0, 0);
  pthread_attr_t attributes;
  pthread_t thread;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  if (!pthread_create(&thread, &attributes, work, NULL)) workers++;
  else if (!workers) fail("start", "a thread");
}

void workers_submit(handler *run, void *subject) {
  struct job *job = allocate(sizeof *job);
  *job = (struct job){.run = run, .subject = subject};
  *(first ? &last->next : &first) = job;
  last = job;
  if (__atomic_add_fetch(&unfinished_jobs, 1, __ATOMIC_RELAXED) > workers && workers < WORKERS_MAX) add_worker();
  sem_post(&waiting);
}
