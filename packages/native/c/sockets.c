#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "addon.h"

EXPORT(socketOutputQueue, 1) {
  int fd = take_descriptor(call), bytes = 0;
  if (call->failed) return NULL;
  return give_result(call, ioctl(fd, SIOCOUTQ, &bytes) == 0 ? bytes : -1);
}
