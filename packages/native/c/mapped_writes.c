// Small writes to a file through a shared mapping: no system call, yet in the page cache if the process is killed.
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "addon.h"

static const napi_type_tag WINDOW_TAG = {0x7c25e9a1d04b638f, 0xe86b3f0952c7a41d};

typedef struct {
  uint8_t *data;
  size_t length;
} Window;

// A full disk or an I/O error raises SIGBUS where a write would have failed. The model keeps access safe in a handler.
static __thread __attribute__((tls_model("initial-exec"))) sigjmp_buf *escape;
static struct sigaction earlier_action;

static void on_bus_error(int signal, siginfo_t *info, void *context) {
  (void)context;
  if (escape && info->si_code > 0) siglongjmp(*escape, 1);
  sigaction(signal, &earlier_action, NULL);
  // A fault happens again by itself, for the earlier action to see.
  if (info->si_code <= 0) raise(signal);
}

static void install_handler(void) {
  struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_NODEFER};
  sigaction(SIGBUS, &action, &earlier_action);
}

static void unmap(Window *window) {
  if (window->length > 0) munmap(window->data, window->length);
  window->length = 0;
}

static void free_window(napi_env env, void *state, void *hint) {
  (void)env, (void)hint;
  unmap(state);
  free(state);
}

EXPORT(windowOpen, 2) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  int fd = take_descriptor(call);
  size_t length = (size_t)take_size(call);
  if (call->failed) return NULL;
  pthread_once(&once, install_handler);
  Window *window = malloc(sizeof(Window));
  void *data = window ? mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0) : MAP_FAILED;
  if (data == MAP_FAILED) {
    int error = errno;
    free(window);
    return give_number(call, -error);
  }
  *window = (Window){data, length};
  return give_handle(call, &WINDOW_TAG, window, free_window);
}

static bool copy_guarded(uint8_t *target, const uint8_t *source, size_t length) {
  sigjmp_buf here;
  if (sigsetjmp(here, 0) != 0) {
    escape = NULL;
    return false;
  }
  escape = &here;
  atomic_signal_fence(memory_order_seq_cst);
  memcpy(target, source, length);
  atomic_signal_fence(memory_order_seq_cst);
  escape = NULL;
  return true;
}

EXPORT(windowWrite, 3) {
  Window *window = take_handle(call, &WINDOW_TAG);
  size_t position = (size_t)take_size(call);
  Bytes source = take_bytes(call);
  if (call->failed) return NULL;
  bool inside = position < window->length && source.length <= window->length - position;
  return give_boolean(call, inside && copy_guarded(window->data + position, source.data, source.length));
}

EXPORT(windowClose, 1) {
  Window *window = take_handle(call, &WINDOW_TAG);
  if (window) unmap(window);
  return NULL;
}
