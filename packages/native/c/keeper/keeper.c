// Holds named descriptors, so that what they refer to outlives the process that uses them. It never reads from one.
//
// `varve-keeper SOCKET` listens there, closes its standard output, and serves one connection at a time:
//   +NAME with a descriptor   keep it
//   -NAME                     close it
//   ?                         answer with +NAME and the descriptor for each, then with a full stop
// It ends when a connection closes while it holds nothing.
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "../descriptors.h"

static Packet *kept;
static size_t count, capacity;

static void fail(const char *step) {
  fprintf(stderr, "varve-keeper: %s: %s\n", step, strerror(errno));
  exit(1);
}

static void drop(const char *name) {
  for (size_t i = 0; i < count; i++) {
    if (strcmp(kept[i].text + 1, name) != 0) continue;
    close(kept[i].fd);
    kept[i] = kept[--count];
    return;
  }
}

static void keep(const Packet *packet) {
  drop(packet->text + 1);
  if (count == capacity) {
    capacity = 2 * capacity + 64;
    if ((kept = reallocarray(kept, capacity, sizeof(Packet))) == NULL) fail("reallocarray");
  }
  kept[count++] = *packet;
}

static void list(int connection) {
  for (size_t i = 0; i < count; i++) {
    if (send_packet(connection, &kept[i]) < 0) return;
  }
  send_packet(connection, &(Packet){".", -1});
}

static void serve(int connection) {
  Packet packet;
  for (ssize_t length; (length = receive_packet(connection, &packet)) != 0;) {
    // A peer that dies with unread answers resets the connection, but what it had sent is still there to read.
    if (length < 0 && errno == ECONNRESET) continue;
    if (length < 0) return;
    if (packet.text[0] == '+' && packet.fd != -1) keep(&packet);
    else if (packet.fd != -1) close(packet.fd);
    else if (packet.text[0] == '-') drop(packet.text + 1);
    else if (packet.text[0] == '?') list(connection);
  }
}

int main(int argc, char **argv) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  if (argc != 2 || strlen(argv[1]) >= sizeof address.sun_path) {
    fputs("usage: varve-keeper SOCKET\n", stderr);
    return 2;
  }
  strcpy(address.sun_path, argv[1]);
  umask(077);
  unlink(argv[1]);
  int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  if (listener == -1 || bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 4)) {
    fail(argv[1]);
  }
  close(STDOUT_FILENO);
  do {
    int connection = TEMP_FAILURE_RETRY(accept(listener, NULL, NULL));
    if (connection == -1) fail("accept");
    serve(connection);
    close(connection);
  } while (count > 0);
  return 0;
}
