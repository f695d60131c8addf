// Runs a list of system calls that the host has composed, and answers with their results.
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "agent.h"
#include "init.h"

struct batch {
  struct session *session;
  void *allocation;
  const struct call *calls;
  uint32_t count;
  uint8_t *data;
  struct frame *reply;
  struct result *results;
  uint32_t next, child_end;
  bool failed, in_child;
  uint8_t *outputs[];
};

static void run_until(struct batch *batch, uint32_t end);

static int output_int(const struct batch *batch, uint32_t call, uint32_t index) {
  int value;
  memcpy(&value, batch->outputs[call] + index * sizeof value, sizeof value);
  return value;
}

// False if the call builds on one that did not succeed.
static bool resolve(const struct batch *batch, uint32_t index, long arguments[6]) {
  const struct call *call = &batch->calls[index];
  for (int slot = 0; slot < 6; slot++) {
    int64_t value = call->arguments[slot];
    uint32_t earlier = value;
    switch (call->kinds[slot]) {
    case ARGUMENT_INPUT:
      value += (long)batch->data;
      break;
    case ARGUMENT_FILLED_OUTPUT:
      value = (long)memcpy(batch->outputs[index], batch->data + value, call->output_bytes);
      break;
    case ARGUMENT_OUTPUT:
      value = (long)batch->outputs[index];
      break;
    case ARGUMENT_RESULT:
    case ARGUMENT_OUTPUT_INT:
      if (earlier >= index || batch->results[earlier].value < 0) return false;
      value = call->kinds[slot] == ARGUMENT_RESULT ? batch->results[earlier].value
                                                   : output_int(batch, earlier, value >> 32);
    }
    arguments[slot] = value;
  }
  return true;
}

static int opened_by(const struct batch *batch, uint32_t index, int fds[2]) {
  uint16_t flags = batch->calls[index].flags;
  if (batch->results[index].value < 0 || !(flags & (CALL_OPENS | CALL_OPENS_PAIR))) return 0;
  if (flags & CALL_OPENS) fds[0] = batch->results[index].value;
  else memcpy(fds, batch->outputs[index], 2 * sizeof *fds);
  return flags & CALL_OPENS ? 1 : 2;
}

// Shares the agent's memory until it calls exec, so it takes no lock and allocates nothing.
static int run_child(void *subject) {
  struct batch *batch = subject;
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, NULL);
  setpriority(PRIO_PROCESS, 0, 0);
  init_leave_shelter();
  run_until(batch, batch->child_end);
  batch->failed = true;
  return 127;
}

static long fork_child(struct batch *batch, const long arguments[6]) {
  if ((unsigned long)arguments[0] > batch->count - batch->next) return -EINVAL;
  batch->child_end = batch->next + arguments[0];
  batch->in_child = true;
  long pid = process_fork(run_child, batch, arguments[1], &batch->failed);
  batch->in_child = false;
  batch->next = batch->child_end;
  return pid;
}

static long perform(struct batch *batch, unsigned number, const long a[6]) {
  if (number >= AGENT_FORK) {
    if (batch->in_child) return -EINVAL;
    return number == AGENT_FORK ? fork_child(batch, a) : call_agent(batch->session, number, a);
  }
  if (number == SYS_close && !batch->in_child) {
    loop_lock();
    descriptor_disown(a[0]);
    loop_unlock();
  }
  long value = syscall(number, a[0], a[1], a[2], a[3], a[4], a[5]);
  return value == -1 ? -errno : value;
}

static void run_until(struct batch *batch, uint32_t end) {
  while (batch->next < end && !batch->failed) {
    uint32_t index = batch->next++;
    const struct call *call = &batch->calls[index];
    struct result *result = &batch->results[index];
    long arguments[6];
    batch->outputs[index] = batch->reply->payload + batch->reply->length;
    if (!resolve(batch, index, arguments)) continue;
    result->value = 0; // An exec that succeeds does not return.
    result->value = perform(batch, call->number, arguments);
    if (result->value < 0) {
      batch->failed |= call->tolerated_error != TOLERATE_ANY && call->tolerated_error != -result->value;
      continue;
    }
    bool is_shorter = call->flags & CALL_SIZED && result->value < call->output_bytes;
    result->output_bytes = is_shorter ? result->value : call->output_bytes;
    batch->reply->length += result->output_bytes;
    int fds[2];
    for (int count = batch->in_child ? 0 : opened_by(batch, index, fds); count--;) {
      loop_lock();
      descriptor_own(fds[count], (void *)call);
      loop_unlock();
    }
  }
}

static void settle_descriptors(struct batch *batch) {
  for (uint32_t index = 0; index < batch->count; index++) {
    const struct call *call = &batch->calls[index];
    int fds[2];
    for (int count = opened_by(batch, index, fds); count--;) {
      bool keep = call->flags & CALL_KEEPS && !batch->failed;
      loop_lock();
      bool is_ours = descriptor_is_owned_by(fds[count], call);
      if (is_ours && keep) descriptor_keep(fds[count], batch->session);
      else if (is_ours) descriptor_disown(fds[count]);
      loop_unlock();
      if (is_ours && !keep) close(fds[count]);
    }
  }
}

// A batch runs to its end even if its host goes away, so none is left half done.
static void run(void *subject) {
  struct batch *batch = subject;
  run_until(batch, batch->count);
  settle_descriptors(batch);
  loop_lock();
  if (!batch->session->ended) channel_send(batch->reply);
  session_release(batch->session);
  loop_unlock();
  free(batch->reply);
  free(batch->allocation);
  free(batch);
}

// The host is trusted with every system call, so this checks only what keeps a mistake from ending PID 1.
static struct batch *parse(uint8_t *payload, size_t length) {
  const struct batch_header *header = (void *)payload;
  if (length < sizeof *header || header->calls > CALLS_MAX) return NULL;
  const struct call *calls = (void *)(header + 1);
  size_t relocations_at = sizeof *header + header->calls * sizeof *calls;
  size_t data_at = relocations_at + header->relocations * sizeof(uint32_t);
  if (data_at > length) return NULL;
  size_t reply_bytes = header->calls * sizeof(struct result);
  for (uint32_t index = 0; index < header->calls; index++) reply_bytes += calls[index].output_bytes;
  if (reply_bytes > PAYLOAD_MAX) return NULL;

  uint8_t *data = payload + data_at;
  for (uint32_t index = 0, offset; index < header->relocations; index++) {
    uintptr_t pointer;
    memcpy(&offset, payload + relocations_at + index * sizeof offset, sizeof offset);
    if (offset + sizeof pointer > length - data_at) return NULL;
    memcpy(&pointer, data + offset, sizeof pointer);
    pointer += (uintptr_t)data;
    memcpy(data + offset, &pointer, sizeof pointer);
  }

  struct batch *batch = allocate(sizeof *batch + header->calls * sizeof *batch->outputs);
  struct frame *reply = allocate(sizeof *reply + reply_bytes);
  *reply = (struct frame){.type = FRAME_RESULTS, .length = header->calls * sizeof(struct result)};
  *batch = (struct batch){.calls = calls, .count = header->calls, .data = data, .reply = reply};
  batch->results = (void *)reply->payload;
  for (uint32_t index = 0; index < batch->count; index++) batch->results[index] = (struct result){-ECANCELED, 0};
  return batch;
}

void batch_submit(struct session *session, uint32_t id, bool in_order, uint8_t *payload, size_t length,
                  void *allocation) {
  struct batch *batch = parse(payload, length);
  if (!batch) {
    channel_send_word(FRAME_CLOSE, 0, id, EINVAL);
    free(allocation);
    return;
  }
  batch->reply->id = id;
  batch->allocation = allocation;
  batch->session = session;
  session->references++;
  if (in_order) run(batch);
  else workers_submit(run, batch);
}
