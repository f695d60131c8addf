// The wire format, which docs/guest.md explains and src/guest/protocol.ts mirrors. Snapshots keep their agent, so
// nothing here may change its meaning: add a frame type or an agent call instead, and raise the version.
#pragma once
#include <stdint.h>

#define PROTOCOL_VERSION 1
#define PORT_NAME "varve.agent"
#define VSOCK_PORT 1
#define RANDOM_FD 3

#define PAYLOAD_MAX (4u << 20)
#define HELLO_MAX 16384
#define CALLS_MAX 1024
#define CHUNK_MAX 65536
#define STREAM_WINDOW (256u << 10)
#define BACKLOG_MAX (1u << 20)
#define BACKLOG_ITEM_COST 32

#define WIRE __attribute__((packed))

// Starts each vsock connection. The agent answers with its own count, as 8 bytes. Another stream starts at zero.
struct WIRE resumption {
  uint64_t stream, received;
};
#define CANNOT_RESUME UINT64_MAX

enum frame_type {
  FRAME_BATCH = 1,
  FRAME_RESULTS = 2,
  FRAME_DATA = 3,
  FRAME_CREDIT = 4,
  FRAME_END = 5,
  FRAME_CLOSE = 6,
  FRAME_EXIT = 7,
  FRAME_GOODBYE = 8,
};

// The detail of a batch that cannot block, and so runs before the next frame is looked at.
#define BATCH_IN_ORDER 1

// A frame from the host is followed by the first four bytes of its session's nonce.
struct WIRE frame {
  uint8_t type, detail;
  uint16_t reserved;
  uint32_t id, length, mask;
  uint8_t payload[];
};
#define TAG_BYTES 4

// A hello is a `struct greeting`, a batch and this footer. The host keeps the marker out of every other frame.
#define MARKER "\xf6\xe1\xf2\xb7\xe5\x9d\xc3\x8a\xd4\xab\x91\xee\x85\xfc\xb0\xc9"
struct WIRE hello_footer {
  uint32_t length;
  uint8_t marker[16];
};

struct WIRE greeting {
  uint8_t nonce[16];
  uint32_t version;
};

// Followed by the calls, the data offsets of the pointers to relocate, and the data.
struct WIRE batch_header {
  uint32_t calls, relocations;
};

enum argument_kind {
  ARGUMENT_VALUE,
  ARGUMENT_INPUT,         // An offset into the batch's data.
  ARGUMENT_OUTPUT,        // This call's output buffer.
  ARGUMENT_FILLED_OUTPUT, // The same, filled first from an offset into the data.
  ARGUMENT_RESULT,        // The result of an earlier call. If that failed, this call is skipped.
  ARGUMENT_OUTPUT_INT,    // An int in an earlier call's output: the call in the low half, the index in the high.
};

enum call_flag {
  CALL_SIZED = 1,      // The result is the length of the output.
  CALL_OPENS = 2,      // The result is a descriptor, to be closed when the batch ends.
  CALL_OPENS_PAIR = 4, // So are the two ints of the output.
  CALL_KEEPS = 8,      // If the batch succeeds, they stay open until the session ends.
};
#define TOLERATE_ANY 0xffff

struct WIRE call {
  uint16_t number, flags;
  uint32_t output_bytes;
  uint8_t kinds[6];
  uint16_t tolerated_error;
  int64_t arguments[6];
};

// A results frame holds one of these for each call, then their outputs.
struct WIRE result {
  int64_t value;
  uint32_t output_bytes;
};

// Numbers below these are the kernel's system calls.
enum agent_call {
  AGENT_FORK = 0x8000, // (calls for the child, clone flags): pid
  AGENT_SUPERVISE,     // (pid, input fd, output fd, error fd, label, label length)
  AGENT_FOLLOW,        // (pid, stream): bytes dropped from the backlog since the last follower
  AGENT_DEADLINE,      // (pid, milliseconds)
  AGENT_SIGNAL,        // (pid, signal)
  AGENT_INPUT,         // (pid): a copy of its input descriptor
  AGENT_CLOSE_INPUT,   // (pid)
  AGENT_LIST,          // (output, capacity): bytes of `struct listed_process`
  AGENT_LABEL,         // (pid, output, capacity): bytes
  AGENT_ATTACH,        // (fd, stream, credit); with no credit, the stream is never read
  AGENT_UNCHANGED,     // (path, inode, size, ctime seconds, ctime nanoseconds); all zero for a missing file
  AGENT_REAL_PATH,     // (path, output of PATH_MAX): bytes
};

struct WIRE listed_process {
  uint32_t pid, label_bytes;
};

// The detail of a process's data frame. One that has no error descriptor is on a terminal.
enum { OUTPUT_STDOUT = 1, OUTPUT_STDERR, OUTPUT_TERMINAL };

// The detail of an exit frame, whose payload is a wait status.
#define EXIT_TIMED_OUT 1
