// An io_uring for passthrough commands, in the shape that ublk gives them: two words, an address and a number.
#include <liburing.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "addon.h"

#define SUBMISSIONS 1024
#define COMPLETIONS 8192

static const napi_type_tag RING_TAG = {0x6d20b5f8e91c473a, 0x8f53ac17d04e69b2};

typedef struct {
  struct io_uring ring;
  napi_ref memory_owner;
  Bytes memory;
  // The most that the kernel reads or writes at one command's address.
  size_t span;
} CommandRing;

typedef struct {
  int32_t fd;
  uint32_t opcode, token, words[2];
  // In `memory`, in units of 4 KiB. Negative for no address.
  int32_t page;
  uint32_t number_low, number_high;
} Command;

typedef struct {
  int32_t token, result;
} Completion;

static void free_ring(napi_env env, void *data, void *hint) {
  (void)hint;
  CommandRing *ring = data;
  io_uring_queue_exit(&ring->ring);
  if (ring->memory_owner) napi_delete_reference(env, ring->memory_owner);
  free(ring);
}

static CommandRing *take_ring(Call *call) {
  napi_value owner = take_value(call);
  napi_valuetype type;
  bool tagged = false;
  void *ring = NULL;
  if (napi_typeof(call->env, owner, &type) == napi_ok && type == napi_object) {
    napi_check_object_type_tag(call->env, owner, &RING_TAG, &tagged);
  }
  if (!tagged || napi_unwrap(call->env, owner, &ring) != napi_ok) refuse(call, "an argument is not an open ring");
  return ring;
}

EXPORT(commandsOpen, 2) {
  Bytes memory = take_bytes(call);
  size_t span = (size_t)take_integer(call, 0, (int64_t)memory.length);
  if (call->failed) return NULL;
  CommandRing *ring = calloc(1, sizeof *ring);
  if (ring == NULL) return give_number(call, -ENOMEM);
  ring->memory = memory, ring->span = span;
  struct io_uring_params parameters = {
      .flags = IORING_SETUP_SQE128 | IORING_SETUP_CQSIZE | IORING_SETUP_SUBMIT_ALL | IORING_SETUP_COOP_TASKRUN |
               IORING_SETUP_TASKRUN_FLAG,
      .cq_entries = COMPLETIONS,
  };
  int result = io_uring_queue_init_params(SUBMISSIONS, &ring->ring, &parameters);
  if (result < 0) {
    free(ring);
    return give_number(call, result);
  }
  napi_value owner;
  if (napi_create_reference(call->env, call->arguments[0], 1, &ring->memory_owner) == napi_ok &&
      napi_create_object(call->env, &owner) == napi_ok && napi_type_tag_object(call->env, owner, &RING_TAG) == napi_ok &&
      napi_wrap(call->env, owner, ring, free_ring, NULL, NULL) == napi_ok) {
    return owner;
  }
  free_ring(call->env, ring, NULL);
  return give_number(call, -ENOMEM);
}

EXPORT(commandsDescriptor, 1) {
  CommandRing *ring = take_ring(call);
  return call->failed ? NULL : give_number(call, ring->ring.ring_fd);
}

static void prepare(const CommandRing *ring, struct io_uring_sqe *entry, const Command *command) {
  struct {
    uint32_t words[2];
    uint64_t address, number;
  } payload = {
      {command->words[0], command->words[1]},
      command->page < 0 ? 0 : (uintptr_t)ring->memory.data + (uint64_t)command->page * 4096,
      (uint64_t)command->number_high << 32 | command->number_low,
  };
  memset(entry, 0, 2 * sizeof *entry);
  entry->opcode = IORING_OP_URING_CMD;
  entry->fd = command->fd;
  entry->cmd_op = command->opcode;
  entry->user_data = command->token;
  memcpy((char *)entry + offsetof(struct io_uring_sqe, cmd), &payload, sizeof payload);
}

static int submit_all(struct io_uring *ring) {
  do {
    int result = io_uring_submit(ring);
    if (result < 0 && result != -EINTR && result != -EAGAIN) return result;
  } while (io_uring_sq_ready(ring) > 0);
  return 0;
}

// Capabilities belong to a thread, so the others keep theirs meanwhile.
static int submit_without_admin(struct io_uring *ring) {
  struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
  struct __user_cap_data_struct held[2], reduced[2];
  if (syscall(SYS_capget, &header, held) == -1) return -errno;
  memcpy(reduced, held, sizeof held);
  reduced[CAP_TO_INDEX(CAP_SYS_ADMIN)].effective &= ~CAP_TO_MASK(CAP_SYS_ADMIN);
  if (syscall(SYS_capset, &header, reduced) == -1) return -errno;
  int result = submit_all(ring);
  return syscall(SYS_capset, &header, held) == -1 ? -errno : result;
}

EXPORT(commandsSubmit, 5) {
  CommandRing *ring = take_ring(call);
  Bytes commands = take_range(call);
  bool without_admin = take_boolean(call);
  if (call->failed) return NULL;
  size_t count = commands.length / sizeof(Command);
  for (size_t i = 0; i < count; i++) {
    Command command;
    memcpy(&command, commands.data + i * sizeof command, sizeof command);
    if (command.page >= 0 && (uint64_t)command.page * 4096 > ring->memory.length - ring->span) {
      return refuse(call, "a command's address lies outside the ring's memory");
    }
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring->ring);
    if (entry == NULL) return refuse(call, "too many commands");
    prepare(ring, entry, &command);
  }
  return give_number(call, without_admin ? submit_without_admin(&ring->ring) : submit_all(&ring->ring));
}

EXPORT(commandsReap, 2) {
  CommandRing *ring = take_ring(call);
  Bytes target = take_bytes(call);
  if (call->failed) return NULL;
  size_t count = 0;
  struct io_uring_cqe *entry;
  // Peeking enters the kernel only for completions that have overflowed, or that wait for this thread.
  while (count < target.length / sizeof(Completion) && io_uring_peek_cqe(&ring->ring, &entry) == 0) {
    Completion completion = {(int32_t)entry->user_data, entry->res};
    memcpy(target.data + count++ * sizeof completion, &completion, sizeof completion);
    io_uring_cqe_seen(&ring->ring, entry);
  }
  return give_number(call, (double)count);
}

EXPORT(commandsClose, 1) {
  void *ring = take_ring(call);
  if (!call->failed && napi_remove_wrap(call->env, call->arguments[0], &ring) == napi_ok) free_ring(call->env, ring, NULL);
  return NULL;
}
