// What every file of the addon shares: exporting functions, and reading their arguments with every range checked.
#pragma once

#include <errno.h>
#include <node_api.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ARGUMENTS_MAX 12

// One call from JavaScript. Arguments are taken in order; the first bad one throws and sets `failed`.
typedef struct {
  napi_env env;
  napi_value arguments[ARGUMENTS_MAX];
  size_t next;
  bool failed;
} Call;

typedef struct {
  uint8_t *data;
  size_t length;
} Bytes;

typedef struct {
  const char *name;
  napi_callback callback;
} Export;

// Defines a function that JavaScript calls as `name` with `count` arguments. The body is given `Call *call`.
#define EXPORT(name, count)                                                                                \
  static napi_value name##_body(Call *call);                                                               \
  static napi_value name##_entry(napi_env env, napi_callback_info info) {                                  \
    _Static_assert(count <= ARGUMENTS_MAX, "too many arguments");                                          \
    Call call;                                                                                             \
    call.env = env, call.next = 0, call.failed = false;                                                    \
    size_t wanted = count;                                                                                 \
    if (napi_get_cb_info(env, info, &wanted, call.arguments, NULL, NULL) != napi_ok) return NULL;          \
    return name##_body(&call);                                                                             \
  }                                                                                                        \
  static const Export name##_export = {#name, name##_entry};                                               \
  static const Export *const name##_listed __attribute__((used, section("varve_exports"))) = &name##_export; \
  static napi_value name##_body(Call *call)

// Throws a RangeError, unless the call has already failed. Returns NULL, for `return refuse(...)`.
napi_value refuse(Call *call, const char *message);

napi_value take_value(Call *call);
// A whole number from `min` to `max`, which lie within 2^53.
int64_t take_integer(Call *call, int64_t min, int64_t max);
int take_descriptor(Call *call);
// A file position or length: 0 to 2^53 - 1.
int64_t take_size(Call *call);
bool take_boolean(Call *call);
// A string without NULs that fits in `capacity` bytes, its terminator included.
void take_string(Call *call, char *text, size_t capacity);
// All the bytes of a typed array of any type, shared or not.
Bytes take_bytes(Call *call);
// Three arguments: a typed array, then an offset and a length in bytes that must lie within it.
Bytes take_range(Call *call);

napi_value give_number(Call *call, double number);
napi_value give_boolean(Call *call, bool value);
// The result of a system call, or the negated errno if that is -1.
napi_value give_result(Call *call, int64_t result);

// Gives a promise of `run(copy of input)`, called on the thread pool. The call's arguments stay alive until it ends.
napi_value give_promise(Call *call, int64_t (*run)(void *input), const void *input, size_t input_size);

// Wraps native state in an object. `tag` tells kinds apart, and `finalize` runs when the object is collected.
napi_value give_handle(Call *call, const napi_type_tag *tag, void *state, napi_finalize finalize);
void *take_handle(Call *call, const napi_type_tag *tag);
