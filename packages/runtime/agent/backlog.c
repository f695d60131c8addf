// Output is kept as the frames that carry it, until the host says that a reader has had each.
#include <stdlib.h>
#include <string.h>

#include "agent.h"

struct piece {
  struct piece *next;
  struct frame frame;
};

struct frame *backlog_add(struct backlog *backlog, uint8_t source, const void *bytes, size_t length) {
  struct piece *piece = allocate(sizeof *piece + length);
  piece->next = NULL;
  piece->frame = (struct frame){.type = FRAME_DATA, .detail = source, .length = length};
  memcpy(piece + 1, bytes, length);
  *(backlog->first ? &backlog->last->next : &backlog->first) = piece;
  backlog->last = piece;
  backlog->cost += length + BACKLOG_ITEM_COST;
  return &piece->frame;
}

bool backlog_shift(struct backlog *backlog) {
  struct piece *piece = backlog->first;
  if (!piece) return false;
  backlog->first = piece->next;
  backlog->cost -= piece->frame.length + BACKLOG_ITEM_COST;
  free(piece);
  return true;
}

// Keeps the newest, which is where a command says how it went.
void backlog_trim(struct backlog *backlog) {
  while (backlog->cost > BACKLOG_MAX + CHUNK_MAX + BACKLOG_ITEM_COST) {
    backlog->dropped_bytes += backlog->first->frame.length;
    backlog_shift(backlog);
  }
}

void backlog_send(struct backlog *backlog, uint32_t stream) {
  for (struct piece *piece = backlog->first; piece; piece = piece->next) {
    piece->frame.id = stream;
    channel_send(&piece->frame);
  }
}
