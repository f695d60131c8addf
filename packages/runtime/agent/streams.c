// Pumps bytes between the host and a socket, pipe, terminal or inotify queue, each way only as far as credit goes.
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "agent.h"

// Some descriptors, like inotify's, refuse a read that has no room for a whole record.
#define READ_MIN 4096

struct stream {
  struct stream *next;
  uint32_t id;
  int fd, error;
  uint32_t read_credit, credit_owed;
  bool reading, writing, host_ended;
  // What the descriptor has not taken yet, in a buffer of STREAM_WINDOW that exists only then.
  uint8_t *unwritten;
  size_t unwritten_start, unwritten_end;
};

static struct stream *streams;

static void destroy(struct stream *stream) {
  struct stream **link = &streams;
  while (*link != stream) link = &(*link)->next;
  *link = stream->next;
  loop_close(&stream->fd);
  free(stream->unwritten);
  free(stream);
}

// After an error the rest is discarded, so that an answer which the peer gave before it closed is still read.
static size_t write_some(struct stream *stream, const uint8_t *bytes, size_t length) {
  ssize_t count = stream->error ? (ssize_t)length : write(stream->fd, bytes, length);
  if (count < 0 && errno == EAGAIN) return 0;
  if (count < 0) {
    stream->error = errno;
    count = length;
  }
  stream->credit_owed += count;
  return count;
}

static void write_unwritten(struct stream *stream) {
  size_t length = stream->unwritten_end - stream->unwritten_start;
  size_t written = write_some(stream, stream->unwritten + stream->unwritten_start, length);
  // A full terminal whose other side has closed is always ready, and yet never takes more or fails.
  if (!written && poll(&(struct pollfd){.fd = stream->fd}, 1, 0) > 0) stream->error = EPIPE;
  stream->unwritten_start += written;
  if (stream->unwritten_start < stream->unwritten_end) return;
  free(stream->unwritten);
  stream->unwritten = NULL;
  stream->unwritten_start = stream->unwritten_end = 0;
}

static void accept_data(struct stream *stream, const uint8_t *bytes, size_t length) {
  size_t written = stream->unwritten ? 0 : write_some(stream, bytes, length);
  size_t rest = length - written, held = stream->unwritten_end - stream->unwritten_start;
  if (!rest) return;
  if (held + rest > STREAM_WINDOW) {
    stream->error = ENOBUFS;
    return;
  }
  if (!stream->unwritten) stream->unwritten = allocate(STREAM_WINDOW);
  if (stream->unwritten_end + rest > STREAM_WINDOW) {
    memmove(stream->unwritten, stream->unwritten + stream->unwritten_start, held);
    stream->unwritten_start = 0;
    stream->unwritten_end = held;
  }
  memcpy(stream->unwritten + stream->unwritten_end, bytes + written, rest);
  stream->unwritten_end += rest;
}

static bool may_read(const struct stream *stream) { return stream->reading && stream->read_credit >= READ_MIN; }

static void read_some(struct stream *stream) {
  static uint8_t bytes[sizeof(struct frame) + CHUNK_MAX];
  struct frame *frame = (void *)bytes;
  ssize_t count = read(stream->fd, frame->payload, stream->read_credit < CHUNK_MAX ? stream->read_credit : CHUNK_MAX);
  if (count < 0 && errno == EAGAIN) return;
  if (count < 0) {
    stream->error = errno;
    stream->reading = false;
    return;
  }
  *frame = (struct frame){.type = count ? FRAME_DATA : FRAME_END, .id = stream->id, .length = count};
  channel_send(frame);
  stream->read_credit -= count;
  stream->reading = count > 0;
}

static void on_ready(void *subject);

static void advance(struct stream *stream) {
  if (stream->writing && stream->host_ended && !stream->unwritten) {
    shutdown(stream->fd, SHUT_WR);
    stream->writing = false;
  }
  if (!stream->reading && (!stream->writing || stream->error)) {
    uint32_t id = stream->id, error = stream->error;
    destroy(stream);
    channel_send_word(FRAME_CLOSE, 0, id, error);
    return;
  }
  if (stream->credit_owed >= STREAM_WINDOW / 4) {
    channel_send_word(FRAME_CREDIT, 0, stream->id, stream->credit_owed);
    stream->credit_owed = 0;
  }
  loop_watch(stream->fd, (may_read(stream) ? EPOLLIN : 0) | (stream->unwritten ? EPOLLOUT : 0), on_ready, stream);
}

static void on_ready(void *subject) {
  struct stream *stream = subject;
  if (stream->unwritten) write_unwritten(stream);
  if (may_read(stream)) read_some(stream);
  advance(stream);
}

long stream_attach(int fd, uint32_t id, uint32_t credit) {
  if (fd >= DESCRIPTORS_MAX || fcntl(fd, F_SETFL, O_NONBLOCK)) return -EBADF;
  descriptor_disown(fd);
  struct stream *stream = allocate(sizeof *stream);
  *stream = (struct stream){streams, id, fd, .read_credit = credit, .reading = credit > 0, .writing = true};
  streams = stream;
  advance(stream);
  return 0;
}

bool streams_receive(const struct frame *frame) {
  struct stream *stream = streams;
  while (stream && stream->id != frame->id) stream = stream->next;
  if (!stream) return false;
  uint32_t credit;
  if (frame->type == FRAME_CLOSE) {
    destroy(stream);
    return true;
  }
  if (frame->type == FRAME_DATA) accept_data(stream, frame->payload, frame->length);
  if (frame->type == FRAME_END) stream->host_ended = true;
  if (frame->type == FRAME_CREDIT && frame->length == sizeof credit) {
    memcpy(&credit, frame->payload, sizeof credit);
    stream->read_credit += credit;
  }
  advance(stream);
  return true;
}

// A reset, so that a peer does not take a request that was cut short for a whole one.
void streams_close_all(void) {
  while (streams) {
    setsockopt(streams->fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    destroy(streams);
  }
}
