// Frames to and from the host, and finding a new host's hello behind whatever the last one left unfinished.
#include <errno.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/uio.h>
#include <unistd.h>

#include "agent.h"

// The port hands over one page for each read, or for each element of a vector.
#define PAGE_BYTES 4096
#define PAGES_PER_READ 64
#define LARGE_FRAME_BYTES 16384
#define INBOX_BYTES (HELLO_MAX + 2 * PAGE_BYTES)
// The port reports a hang-up late and out of order with data, so only a lasting one means that the host is gone.
#define HANG_UP_GRACE_MS 2000
#define IDLE_TRIM_MS 1000

struct unsent {
  struct unsent *next;
  size_t length, written;
  uint8_t bytes[];
};

static int port;
static bool on_vsock;
static struct session *session;
static uint8_t tag[TAG_BYTES];
static bool aligned;
static uint8_t *inbox;
static size_t inbox_capacity, inbox_length;
static struct unsent *first_unsent, *last_unsent;
static int64_t give_up_at_ms, trim_at_ms;

static void on_ready(void *);

// Edge-triggered, because a port without a host is always ready.
static void watch_port(void) {
  if (!on_vsock) loop_watch(port, EPOLLET | EPOLLIN | (first_unsent ? EPOLLOUT : 0), on_ready, NULL);
}

static ssize_t write_port(const uint8_t *bytes, size_t length) {
  return on_vsock ? vsock_write(bytes, length) : write(port, bytes, length);
}

static void note_large_buffer(void) {
  trim_at_ms = loop_now_ms() + IDLE_TRIM_MS;
  loop_tick_at(trim_at_ms);
}

static size_t write_some(const uint8_t *bytes, size_t length) {
  size_t written = 0;
  for (ssize_t count; written < length && (count = write_port(bytes + written, length - written)) > 0;)
    written += count;
  return written;
}

static void drop_first_unsent(void) {
  struct unsent *next = first_unsent->next;
  free(first_unsent);
  first_unsent = next;
}

static void flush(void) {
  for (struct unsent *unsent; (unsent = first_unsent); drop_first_unsent()) {
    unsent->written += write_some(unsent->bytes + unsent->written, unsent->length - unsent->written);
    if (unsent->written < unsent->length) break;
  }
  watch_port();
}

static void send_bytes(const void *bytes, size_t length) {
  if (length > LARGE_FRAME_BYTES) note_large_buffer();
  size_t written = first_unsent ? 0 : write_some(bytes, length);
  if (written == length) return;
  struct unsent *unsent = allocate(sizeof *unsent + length - written);
  *unsent = (struct unsent){.length = length - written};
  memcpy(unsent->bytes, (const uint8_t *)bytes + written, unsent->length);
  *(first_unsent ? &last_unsent->next : &first_unsent) = unsent;
  last_unsent = unsent;
  watch_port();
}

void channel_send(const struct frame *frame) { send_bytes(frame, sizeof *frame + frame->length); }

void channel_send_word(enum frame_type type, uint8_t detail, uint32_t id, uint32_t word) {
  uint8_t bytes[sizeof(struct frame) + sizeof word];
  *(struct frame *)bytes = (struct frame){.type = type, .detail = detail, .id = id, .length = sizeof word};
  memcpy(bytes + sizeof(struct frame), &word, sizeof word);
  send_bytes(bytes, sizeof bytes);
}

static void end_session(void) {
  if (session) session_end(session);
  session = NULL;
  aligned = false;
}

static void submit_copy(uint32_t id, bool in_order, const uint8_t *payload, size_t length) {
  uint8_t *copy = memcpy(allocate(length), payload, length);
  batch_submit(session, id, in_order, copy, length, copy);
}

// A host sends nothing after its hello until it is answered, so a hello can only be the last thing received.
static void accept_hello(void) {
  if (inbox_length < sizeof(struct hello_footer)) return;
  size_t before = inbox_length - sizeof(struct hello_footer);
  const struct hello_footer *footer = (void *)(inbox + before);
  if (memcmp(footer->marker, MARKER, sizeof footer->marker)) return;
  if (footer->length > before || footer->length < sizeof(struct greeting)) return;
  struct greeting *greeting = (void *)(inbox + before - footer->length);

  end_session();
  while (first_unsent) drop_first_unsent();
  session = session_begin();
  aligned = true;
  inbox_length = 0;
  memcpy(tag, greeting->nonce, sizeof tag);
  greeting->version = PROTOCOL_VERSION;
  send_bytes(greeting, sizeof *greeting);
  submit_copy(0, true, (uint8_t *)(greeting + 1), footer->length - sizeof *greeting);
}

// Moves what is left from `start` on to a new inbox, and returns the old one.
static void *replace_inbox(size_t start, size_t capacity) {
  uint8_t *old = inbox;
  inbox_length -= start;
  inbox_capacity = capacity;
  inbox = memcpy(allocate(capacity), old + start, inbox_length);
  return old;
}

// The size of the frame at `start`, or zero if that is not known.
static size_t frame_bytes(size_t start) {
  if (!aligned || inbox_length - start < sizeof(struct frame)) return 0;
  const struct frame *frame = (void *)(inbox + start);
  aligned = frame->type && frame->length <= PAYLOAD_MAX;
  return aligned ? sizeof *frame + frame->length + TAG_BYTES : 0;
}

static void dispatch_frames(void) {
  size_t start = 0;
  for (size_t bytes; (bytes = frame_bytes(start)) && bytes <= inbox_length - start;) {
    struct frame *frame = (void *)(inbox + start);
    // A frame that a hello has filled up ends in the wrong tag.
    if (!(aligned = !memcmp(frame->payload + frame->length, tag, sizeof tag))) break;
    if (frame->mask)
      for (uint32_t index = 0; index < frame->length; index++) frame->payload[index] ^= frame->mask >> index % 4 * 8;
    start += bytes;
    if (frame->type != FRAME_BATCH) {
      if (!streams_receive(frame)) processes_receive(frame);
    } else if (bytes < LARGE_FRAME_BYTES) {
      submit_copy(frame->id, frame->detail & BATCH_IN_ORDER, frame->payload, frame->length);
    } else {
      void *allocation = replace_inbox(start, INBOX_BYTES);
      start = 0;
      batch_submit(session, frame->id, frame->detail & BATCH_IN_ORDER, frame->payload, frame->length, allocation);
    }
  }
  if (!aligned && inbox_length - start > HELLO_MAX) start = inbox_length - HELLO_MAX;
  inbox_length -= start;
  if (start) memmove(inbox, inbox + start, inbox_length);
}

// Reads less than a page past the current frame, so that a large batch can keep the buffer that it arrived in.
static ssize_t read_more(void) {
  size_t bytes = frame_bytes(0);
  size_t pages = bytes ? (bytes - inbox_length + PAGE_BYTES - 1) / PAGE_BYTES : 1;
  if (inbox_length + pages * PAGE_BYTES > inbox_capacity) {
    free(replace_inbox(0, inbox_length + (pages + 1) * PAGE_BYTES));
    note_large_buffer();
  }
  if (pages > PAGES_PER_READ) pages = PAGES_PER_READ;
  struct iovec vector[PAGES_PER_READ];
  for (size_t page = 0; page < pages; page++)
    vector[page] = (struct iovec){inbox + inbox_length + page * PAGE_BYTES, PAGE_BYTES};
  return on_vsock ? vsock_read(vector, pages) : readv(port, vector, pages);
}

static void on_ready(void *) {
  flush();
  ssize_t count;
  while ((count = read_more()) > 0) {
    give_up_at_ms = 0;
    inbox_length += count;
    dispatch_frames();
    accept_hello();
    // Lets workers answer while a long run of frames arrives.
    loop_unlock();
    loop_lock();
  }
  if (count < 0 && errno == EAGAIN) give_up_at_ms = 0;
  else if (session && !give_up_at_ms) loop_tick_at(give_up_at_ms = loop_now_ms() + HANG_UP_GRACE_MS);
}

void channel_tick(int64_t now_ms) {
  if (give_up_at_ms) on_ready(NULL);
  if (give_up_at_ms && give_up_at_ms <= now_ms) {
    give_up_at_ms = 0;
    end_session();
    channel_send_word(FRAME_GOODBYE, 0, 0, 0);
  }
  if (trim_at_ms && trim_at_ms <= now_ms) {
    trim_at_ms = 0;
    malloc_trim(0);
  }
  if (give_up_at_ms) loop_tick_at(give_up_at_ms);
  if (trim_at_ms) loop_tick_at(trim_at_ms);
}

void channel_init(int fd) {
  port = fd;
  if ((on_vsock = port_is_vsock())) vsock_init(fd, on_ready);
  inbox = allocate(inbox_capacity = INBOX_BYTES);
  watch_port();
}
