// One message on a SOCK_SEQPACKET socket: a short text, and perhaps a descriptor. The addon and the keeper share it.
#pragma once

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct {
  char text[96];
  int fd;
} Packet;

typedef union {
  struct cmsghdr header;
  char bytes[CMSG_SPACE(sizeof(int))];
} PacketRights;

static inline ssize_t send_packet(int socket, Packet *packet) {
  PacketRights rights = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
  memcpy(CMSG_DATA(&rights.header), &packet->fd, sizeof(int));
  struct iovec vector = {packet->text, strlen(packet->text)};
  struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
  if (packet->fd != -1) message.msg_control = &rights, message.msg_controllen = sizeof rights;
  for (;;) {
    ssize_t length = sendmsg(socket, &message, MSG_NOSIGNAL);
    if (length != -1 || (errno != EAGAIN && errno != EINTR)) return length;
    // An event loop that watches the socket has made it non-blocking.
    poll(&(struct pollfd){.fd = socket, .events = POLLOUT}, 1, -1);
  }
}

static inline ssize_t receive_packet(int socket, Packet *packet) {
  PacketRights rights;
  struct iovec vector = {packet->text, sizeof packet->text - 1};
  // CMSG_LEN leaves room for exactly one descriptor, so the kernel closes any others.
  struct msghdr message = {
      .msg_iov = &vector, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = CMSG_LEN(sizeof(int))};
  ssize_t length = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
  packet->fd = -1;
  if (length < 0) return length;
  packet->text[length] = '\0';
  if (message.msg_controllen >= CMSG_LEN(sizeof(int)) && rights.header.cmsg_type == SCM_RIGHTS) {
    memcpy(&packet->fd, CMSG_DATA(&rights.header), sizeof(int));
  }
  return length;
}
