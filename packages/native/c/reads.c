// File reads through an io_uring that belongs to one JavaScript thread.
#include <liburing.h>
#include <stdlib.h>
#include <string.h>

#include "addon.h"

static const napi_type_tag READER_TAG = {0x3e7a90c15b48d2f6, 0xa4d1087c6e93b52f};

typedef struct {
  struct io_uring ring;
  unsigned capacity, in_flight;
} Reader;

// The kernel must be done with a thread's buffers before they are freed with it.
static void close_reader(napi_env env, void *state, void *hint) {
  (void)env, (void)hint;
  Reader *reader = state;
  for (unsigned left = reader->in_flight - io_uring_sq_ready(&reader->ring); left > 0;) {
    struct io_uring_cqe *completion;
    int result = io_uring_wait_cqe(&reader->ring, &completion);
    if (result == -EINTR) continue;
    if (result < 0) break;
    io_uring_cqe_seen(&reader->ring, completion);
    left--;
  }
  io_uring_queue_exit(&reader->ring);
  free(reader);
}

EXPORT(readerOpen, 1) {
  unsigned capacity = (unsigned)take_integer(call, 1, 4096);
  if (call->failed) return NULL;
  Reader *reader = calloc(1, sizeof(Reader));
  int result = reader ? io_uring_queue_init(capacity, &reader->ring, 0) : -ENOMEM;
  // This feature came with the read operation, in Linux 5.6.
  if (result == 0 && !(reader->ring.features & IORING_FEAT_RW_CUR_POS)) {
    io_uring_queue_exit(&reader->ring);
    result = -ENOSYS;
  }
  if (result < 0) {
    free(reader);
    return give_number(call, result);
  }
  reader->capacity = capacity;
  return give_handle(call, &READER_TAG, reader, close_reader);
}

EXPORT(readerDescriptor, 1) {
  Reader *reader = take_handle(call, &READER_TAG);
  return call->failed ? NULL : give_number(call, reader->ring.ring_fd);
}

// The caller keeps the target alive until the read has been reaped.
EXPORT(readerQueue, 7) {
  Reader *reader = take_handle(call, &READER_TAG);
  int64_t id = take_integer(call, 0, INT32_MAX);
  int fd = take_descriptor(call);
  int64_t position = take_size(call);
  Bytes target = take_range(call);
  if (call->failed) return NULL;
  struct io_uring_sqe *request = reader->in_flight < reader->capacity ? io_uring_get_sqe(&reader->ring) : NULL;
  if (request == NULL) return refuse(call, "the ring is full");
  unsigned length = target.length < (1u << 30) ? (unsigned)target.length : 1u << 30;
  io_uring_prep_read(request, fd, target.data, length, (uint64_t)position);
  request->user_data = (uint64_t)id;
  reader->in_flight++;
  return NULL;
}

// Gives the number of reads that the kernel has not taken yet.
EXPORT(readerSubmit, 1) {
  Reader *reader = take_handle(call, &READER_TAG);
  if (call->failed) return NULL;
  io_uring_submit(&reader->ring);
  return give_number(call, io_uring_sq_ready(&reader->ring));
}

// Fills an array with pairs of an id and a result, and gives their number.
EXPORT(readerReap, 2) {
  Reader *reader = take_handle(call, &READER_TAG);
  Bytes results = take_bytes(call);
  if (call->failed) return NULL;
  size_t count = 0;
  int32_t pair[2];
  struct io_uring_cqe *completion;
  while (count < results.length / sizeof pair && io_uring_peek_cqe(&reader->ring, &completion) == 0) {
    pair[0] = (int32_t)completion->user_data, pair[1] = completion->res;
    memcpy(results.data + count++ * sizeof pair, pair, sizeof pair);
    io_uring_cqe_seen(&reader->ring, completion);
    reader->in_flight--;
  }
  return give_number(call, (double)count);
}
