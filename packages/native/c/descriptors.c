// Reading and writing a device's descriptor without allocating, and passing descriptors between processes.
#include "descriptors.h"

#include <sys/un.h>

#include "addon.h"

EXPORT(descriptorRead, 4) {
  int fd = take_descriptor(call);
  Bytes target = take_range(call);
  return call->failed ? NULL : give_result(call, TEMP_FAILURE_RETRY(read(fd, target.data, target.length)));
}

EXPORT(descriptorWrite, 4) {
  int fd = take_descriptor(call);
  Bytes source = take_range(call);
  return call->failed ? NULL : give_result(call, TEMP_FAILURE_RETRY(write(fd, source.data, source.length)));
}

EXPORT(packetConnect, 1) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  take_string(call, address.sun_path, sizeof address.sun_path);
  if (call->failed) return NULL;
  int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (fd == -1 || connect(fd, (struct sockaddr *)&address, sizeof address) == 0) return give_result(call, fd);
  int error = errno;
  close(fd);
  return give_number(call, -error);
}

EXPORT(packetSend, 3) {
  int socket = take_descriptor(call);
  Packet packet;
  take_string(call, packet.text, sizeof packet.text);
  packet.fd = (int)take_integer(call, -1, INT32_MAX);
  return call->failed ? NULL : give_result(call, send_packet(socket, &packet));
}

// Gives the packet's text, and puts its descriptor or -1 in the second argument.
EXPORT(packetReceive, 2) {
  int socket = take_descriptor(call);
  Bytes received = take_bytes(call);
  if (received.length != sizeof(int)) refuse(call, "one 32-bit integer is required");
  if (call->failed) return NULL;
  Packet packet;
  ssize_t length = receive_packet(socket, &packet);
  if (length <= 0) return give_number(call, length == 0 ? -EPIPE : -errno);
  memcpy(received.data, &packet.fd, sizeof(int));
  napi_value text = NULL;
  napi_create_string_latin1(call->env, packet.text, (size_t)length, &text);
  return text;
}
