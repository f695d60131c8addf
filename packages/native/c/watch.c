// Calls JavaScript when a descriptor is readable, from the event loop of the thread that asked.
#include <stdlib.h>

#include "addon.h"

// Node-API's headers leave out libuv's. These few functions are part of its stable ABI and need no structure's layout.
enum { UV_POLL = 8, UV_READABLE = 1 };
size_t uv_handle_size(int type);
int uv_poll_init(struct uv_loop_s *loop, void *handle, int fd);
int uv_poll_start(void *handle, int events, void (*callback)(void *handle, int status, int events));
void uv_close(void *handle, void (*callback)(void *handle));
void uv_ref(void *handle);
void uv_unref(void *handle);

static const napi_type_tag WATCH_TAG = {0x9b1f6c2a47d3e805, 0x51c8a07e3f92b6d4};

typedef struct {
  napi_env env;
  napi_ref callback, owner;
  napi_async_context context;
  napi_async_cleanup_hook_handle hook;
  bool closing;
  max_align_t poll[];
} Watch;

static Watch *watch_of(void *handle) { return (Watch *)((char *)handle - offsetof(Watch, poll)); }

static void on_readable(void *handle, int status, int events) {
  (void)status, (void)events;
  Watch *watch = watch_of(handle);
  napi_env env = watch->env;
  napi_handle_scope scope;
  if (napi_open_handle_scope(env, &scope) != napi_ok) return;
  napi_value callback, owner, error;
  if (napi_get_reference_value(env, watch->callback, &callback) == napi_ok &&
      napi_get_reference_value(env, watch->owner, &owner) == napi_ok &&
      napi_make_callback(env, watch->context, owner, callback, 0, NULL, NULL) == napi_pending_exception &&
      napi_get_and_clear_last_exception(env, &error) == napi_ok) {
    napi_fatal_exception(env, error);
  }
  napi_close_handle_scope(env, scope);
}

static void on_closed(void *handle) {
  Watch *watch = watch_of(handle);
  if (watch->context) napi_async_destroy(watch->env, watch->context);
  if (watch->callback) napi_delete_reference(watch->env, watch->callback);
  if (watch->owner) napi_delete_reference(watch->env, watch->owner);
  if (watch->hook) napi_remove_async_cleanup_hook(watch->hook);
  free(watch);
}

static void close_watch(napi_async_cleanup_hook_handle hook, void *data) {
  (void)hook;
  Watch *watch = data;
  if (!watch->closing) uv_close(watch->poll, on_closed);
  watch->closing = true;
}

EXPORT(watchStart, 2) {
  napi_env env = call->env;
  int fd = take_descriptor(call);
  napi_value callback = take_value(call), owner, name;
  napi_valuetype type;
  if (napi_typeof(env, callback, &type) != napi_ok || type != napi_function) refuse(call, "a callback is required");
  struct uv_loop_s *loop;
  if (call->failed || napi_get_uv_event_loop(env, &loop) != napi_ok) return NULL;
  Watch *watch = calloc(1, sizeof(Watch) + uv_handle_size(UV_POLL));
  if (watch == NULL) return give_number(call, -ENOMEM);
  watch->env = env;
  int result = uv_poll_init(loop, watch->poll, fd);
  if (result < 0) {
    free(watch);
    return give_number(call, result);
  }
  if (napi_add_async_cleanup_hook(env, close_watch, watch, &watch->hook) != napi_ok ||
      napi_create_object(env, &owner) != napi_ok || napi_type_tag_object(env, owner, &WATCH_TAG) != napi_ok ||
      napi_create_reference(env, owner, 1, &watch->owner) != napi_ok ||
      napi_create_reference(env, callback, 1, &watch->callback) != napi_ok ||
      napi_create_string_latin1(env, "varve.watch", NAPI_AUTO_LENGTH, &name) != napi_ok ||
      napi_async_init(env, owner, name, &watch->context) != napi_ok ||
      napi_wrap(env, owner, watch, NULL, NULL, NULL) != napi_ok) {
    result = -ENOMEM;
  } else {
    result = uv_poll_start(watch->poll, UV_READABLE, on_readable);
  }
  if (result == 0) return owner;
  close_watch(NULL, watch);
  return give_number(call, result);
}

// Gives NULL for a watch that has been stopped.
static Watch *take_watch(Call *call, bool release) {
  napi_value owner = take_value(call);
  napi_valuetype type;
  bool tagged = false;
  void *watch = NULL;
  if (napi_typeof(call->env, owner, &type) == napi_ok && type == napi_object) {
    napi_check_object_type_tag(call->env, owner, &WATCH_TAG, &tagged);
  }
  if (!tagged) refuse(call, "an argument is not a watch");
  else if (release) napi_remove_wrap(call->env, owner, &watch);
  else napi_unwrap(call->env, owner, &watch);
  return watch;
}

EXPORT(watchKeepAlive, 2) {
  Watch *watch = take_watch(call, false);
  bool on = take_boolean(call);
  if (watch && !call->failed) (on ? uv_ref : uv_unref)(watch->poll);
  return NULL;
}

EXPORT(watchStop, 1) {
  Watch *watch = take_watch(call, true);
  if (watch) close_watch(NULL, watch);
  return NULL;
}
