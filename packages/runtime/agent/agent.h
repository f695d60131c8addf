// What the agent's files offer each other. Functions that can fail return a negated errno.
// One lock guards all state. The main thread holds it whenever it is awake; workers take it between system calls.
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

#include "protocol.h"

#define DESCRIPTORS_MAX 65536

// main.c
_Noreturn void fail(const char *action, const char *subject);
void *allocate(size_t bytes);

// boot.c: leaves the image as the root, and returns the channel's descriptor.
int boot(void);
bool port_is_vsock(void);

// loop.c: a handler may be called when there is nothing to do.
typedef void handler(void *subject);
void loop_init(void);
_Noreturn void loop_run(void);
void loop_lock(void);
void loop_unlock(void);
void loop_watch(int fd, uint32_t events, handler *on_ready, void *subject);
void loop_close(int *fd);
int64_t loop_now_ms(void);
void loop_tick_at(int64_t time_ms);

// channel.c
void channel_init(int fd);
void channel_tick(int64_t now_ms);
void channel_send(const struct frame *frame);
void channel_send_word(enum frame_type type, uint8_t detail, uint32_t id, uint32_t word);

// vsock.c: reads and writes as a virtio-serial port does, and so reads nothing while there is no host.
int vsock_listen(void);
void vsock_init(int listener, handler *on_ready);
ssize_t vsock_read(const struct iovec *vector, int pieces);
ssize_t vsock_write(const uint8_t *bytes, size_t length);

// session.c: all that one host has opened. It ends when that host is gone and its last batch is done.
struct session {
  unsigned references;
  unsigned descriptors;
  bool ended;
};
struct session *session_begin(void);
void session_end(struct session *session);
void session_release(struct session *session);
void descriptor_own(int fd, void *owner);
void descriptor_keep(int fd, struct session *session);
bool descriptor_is_owned_by(int fd, const void *owner);
void descriptor_disown(int fd);

// workers.c: `run` is called without the lock.
void workers_submit(handler *run, void *subject);

// batch.c: frees `allocation`, in which the payload lies.
void batch_submit(struct session *session, uint32_t id, bool in_order, uint8_t *payload, size_t length,
                  void *allocation);

// calls.c
long call_agent(struct session *session, unsigned number, const long arguments[6]);

// backlog.c: a process's output, from the oldest piece that no reader has acknowledged.
struct backlog {
  struct piece *first, *last;
  size_t cost;
  long dropped_bytes;
};
struct frame *backlog_add(struct backlog *backlog, uint8_t source, const void *bytes, size_t length);
bool backlog_shift(struct backlog *backlog);
void backlog_trim(struct backlog *backlog);
void backlog_send(struct backlog *backlog, uint32_t stream);

// processes.c
void processes_init(void);
void processes_tick(int64_t now_ms);
void processes_unfollow_all(void);
void processes_receive(const struct frame *frame);
long process_fork(int (*child)(void *), void *subject, int clone_flags, const bool *failed);
long process_supervise(pid_t pid, const int fds[3], const void *label, size_t label_bytes);
long process_follow(pid_t pid, uint32_t stream);
long process_set_deadline(pid_t pid, int64_t after_ms);
long process_signal(pid_t pid, int signal);
long process_copy_input(pid_t pid);
long process_close_input(pid_t pid);
long process_list(struct listed_process *output, size_t capacity_bytes);
long process_label(pid_t pid, void *output, size_t capacity_bytes);

// streams.c
long stream_attach(int fd, uint32_t id, uint32_t credit);
bool streams_receive(const struct frame *frame);
void streams_close_all(void);
