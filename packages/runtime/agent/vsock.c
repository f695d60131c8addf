// The channel's port under Firecracker: one stream of bytes over a series of vsock connections.
//
// A snapshot resets every connection and loses what is on its way. So each connection starts with both sides saying
// how much of the stream they have received, and each sends the rest again.
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <linux/vm_sockets.h>

#include "agent.h"

// Firecracker takes no more than 64 KiB ahead of its host.
#define HISTORY_BYTES (256u << 10)

static int listener, connection = -1;
static handler *on_ready;
static struct resumption request;
static size_t request_bytes;
static uint64_t stream, received, sent, resent;
static uint8_t history[HISTORY_BYTES];

static bool is_open(void) { return connection >= 0 && request_bytes == sizeof request; }

static size_t piece_at(uint64_t position, size_t length) {
  size_t room = HISTORY_BYTES - position % HISTORY_BYTES;
  return length < room ? length : room;
}

static bool catch_up(void) {
  while (is_open() && resent < sent) {
    ssize_t count = send(connection, history + resent % HISTORY_BYTES, piece_at(resent, sent - resent), MSG_NOSIGNAL);
    if (count <= 0) return false;
    resent += count;
  }
  return is_open();
}

static void answer_request(void) {
  ssize_t count = read(connection, (uint8_t *)&request + request_bytes, sizeof request - request_bytes);
  if (count == 0 || (count < 0 && errno != EAGAIN)) loop_close(&connection);
  if (count <= 0 || (request_bytes += count) < sizeof request) return;
  if (request.stream != stream) received = sent = 0;
  stream = request.stream;
  resent = request.received;
  bool is_possible = resent <= sent && sent - resent <= HISTORY_BYTES;
  uint64_t answer = is_possible ? received : CANNOT_RESUME;
  if (send(connection, &answer, sizeof answer, MSG_NOSIGNAL) != sizeof answer || !is_possible) loop_close(&connection);
}

static void on_connection_ready(void *) {
  if (!is_open()) answer_request();
  catch_up();
  on_ready(NULL);
}

// Only the host may connect, and its latest connection wins.
static void on_listener_ready(void *) {
  struct sockaddr_vm peer;
  socklen_t length = sizeof peer;
  int fd = accept4(listener, (struct sockaddr *)&peer, &length, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (fd < 0) return;
  if (peer.svm_cid != VMADDR_CID_HOST || fd >= DESCRIPTORS_MAX) return (void)close(fd);
  loop_close(&connection);
  connection = fd;
  request_bytes = 0;
  loop_watch(connection, EPOLLET | EPOLLIN | EPOLLOUT, on_connection_ready, NULL);
}

int vsock_listen(void) {
  struct sockaddr_vm address = {.svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_ANY, .svm_port = VSOCK_PORT};
  int fd = socket(AF_VSOCK, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) || listen(fd, 8)) fail("listen on", "vsock");
  return fd;
}

void vsock_init(int fd, handler *ready) {
  listener = fd;
  on_ready = ready;
  loop_watch(listener, EPOLLIN, on_listener_ready, NULL);
}

ssize_t vsock_read(const struct iovec *vector, int pieces) {
  if (!is_open()) return 0;
  ssize_t count = readv(connection, vector, pieces);
  if (count > 0) received += count;
  if (count > 0 || (count < 0 && errno == EAGAIN)) return count;
  loop_close(&connection);
  return 0;
}

ssize_t vsock_write(const uint8_t *bytes, size_t length) {
  ssize_t count = catch_up() ? send(connection, bytes, piece_at(sent, length), MSG_NOSIGNAL) : 0;
  if (count <= 0) return count;
  memcpy(history + sent % HISTORY_BYTES, bytes, count);
  resent = sent += count;
  return count;
}
