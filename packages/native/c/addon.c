#include "addon.h"

#include <stdlib.h>
#include <string.h>

#define SAFE_INTEGER_MAX 9007199254740991

napi_value refuse(Call *call, const char *message) {
  if (!call->failed) napi_throw_range_error(call->env, "ERR_OUT_OF_RANGE", message);
  call->failed = true;
  return NULL;
}

napi_value take_value(Call *call) { return call->arguments[call->next++]; }

int64_t take_integer(Call *call, int64_t min, int64_t max) {
  double number;
  if (napi_get_value_double(call->env, take_value(call), &number) == napi_ok && number >= (double)min &&
      number <= (double)max && number == (double)(int64_t)number) {
    return (int64_t)number;
  }
  refuse(call, "an argument is not a whole number within its range");
  return min;
}

int take_descriptor(Call *call) { return (int)take_integer(call, 0, INT32_MAX); }

int64_t take_size(Call *call) { return take_integer(call, 0, SAFE_INTEGER_MAX); }

bool take_boolean(Call *call) {
  bool value = false;
  if (napi_get_value_bool(call->env, take_value(call), &value) != napi_ok) refuse(call, "an argument is not a boolean");
  return value;
}

void take_string(Call *call, char *text, size_t capacity) {
  napi_value value = take_value(call);
  size_t length;
  if (napi_get_value_string_utf8(call->env, value, NULL, 0, &length) == napi_ok && length < capacity &&
      napi_get_value_string_utf8(call->env, value, text, capacity, NULL) == napi_ok && strlen(text) == length) {
    return;
  }
  text[0] = '\0';
  refuse(call, "an argument is not a string, is too long, or holds a NUL");
}

Bytes take_bytes(Call *call) {
  // An empty array may have no address, and C's library takes no null pointer even with a length of 0.
  static _Alignas(8) uint8_t nothing[8];
  size_t length = 0;
  void *data = NULL;
  if (napi_get_buffer_info(call->env, take_value(call), &data, &length) != napi_ok) {
    refuse(call, "an argument is not a typed array");
  }
  return data == NULL ? (Bytes){nothing, 0} : (Bytes){data, length};
}

Bytes take_range(Call *call) {
  Bytes bytes = take_bytes(call);
  size_t offset = (size_t)take_integer(call, 0, (int64_t)bytes.length);
  size_t length = (size_t)take_integer(call, 0, (int64_t)(bytes.length - offset));
  return (Bytes){bytes.data + offset, length};
}

napi_value give_number(Call *call, double number) {
  napi_value value = NULL;
  // A small integer needs no heap object.
  if (number >= INT32_MIN && number <= INT32_MAX && number == (int32_t)number) {
    napi_create_int32(call->env, (int32_t)number, &value);
  } else {
    napi_create_double(call->env, number, &value);
  }
  return value;
}

napi_value give_boolean(Call *call, bool value) {
  napi_value result = NULL;
  napi_get_boolean(call->env, value, &result);
  return result;
}

napi_value give_result(Call *call, int64_t result) { return give_number(call, result == -1 ? -errno : (double)result); }

napi_value give_handle(Call *call, const napi_type_tag *tag, void *state, napi_finalize finalize) {
  napi_value handle;
  if (napi_create_external(call->env, state, finalize, NULL, &handle) != napi_ok) {
    finalize(call->env, state, NULL);
    return NULL;
  }
  return napi_type_tag_object(call->env, handle, tag) == napi_ok ? handle : NULL;
}

void *take_handle(Call *call, const napi_type_tag *tag) {
  napi_value handle = take_value(call);
  void *state = NULL;
  bool tagged = false;
  if (napi_get_value_external(call->env, handle, &state) == napi_ok) {
    napi_check_object_type_tag(call->env, handle, tag, &tagged);
  }
  if (!tagged) refuse(call, "an argument is not a handle of the right kind");
  return tagged ? state : NULL;
}

typedef struct {
  napi_async_work work;
  napi_deferred deferred;
  napi_ref held[ARGUMENTS_MAX];
  int64_t (*run)(void *input);
  int64_t result;
  max_align_t input[];
} Job;

static void run_job(napi_env env, void *data) {
  (void)env;
  Job *job = data;
  job->result = job->run(job->input);
}

static void finish_job(napi_env env, napi_status status, void *data) {
  Job *job = data;
  napi_value result;
  if (job->deferred && napi_create_int64(env, status == napi_ok ? job->result : -ECANCELED, &result) == napi_ok) {
    napi_resolve_deferred(env, job->deferred, result);
  }
  for (size_t i = 0; i < ARGUMENTS_MAX; i++) {
    if (job->held[i]) napi_delete_reference(env, job->held[i]);
  }
  if (job->work) napi_delete_async_work(env, job->work);
  free(job);
}

napi_value give_promise(Call *call, int64_t (*run)(void *input), const void *input, size_t input_size) {
  napi_env env = call->env;
  Job *job = calloc(1, sizeof(Job) + input_size);
  if (job == NULL) return refuse(call, "out of memory");
  job->run = run;
  memcpy(job->input, input, input_size);
  for (size_t i = 0; i < call->next; i++) {
    napi_valuetype type;
    if (napi_typeof(env, call->arguments[i], &type) == napi_ok && type == napi_object) {
      napi_create_reference(env, call->arguments[i], 1, &job->held[i]);
    }
  }
  napi_value name, promise = NULL;
  if (napi_create_promise(env, &job->deferred, &promise) != napi_ok ||
      napi_create_string_latin1(env, "varve", NAPI_AUTO_LENGTH, &name) != napi_ok ||
      napi_create_async_work(env, NULL, name, run_job, finish_job, job, &job->work) != napi_ok ||
      napi_queue_async_work(env, job->work) != napi_ok) {
    finish_job(env, napi_cancelled, job);
  }
  return promise;
}

// The linker gathers every EXPORT between these two symbols.
extern const Export *const __start_varve_exports[], *const __stop_varve_exports[];

NAPI_MODULE_INIT() {
  for (const Export *const *item = __start_varve_exports; item < __stop_varve_exports; item++) {
    napi_value function;
    if (napi_create_function(env, (*item)->name, NAPI_AUTO_LENGTH, (*item)->callback, NULL, &function) != napi_ok ||
        napi_set_named_property(env, exports, (*item)->name, function) != napi_ok) {
      return NULL;
    }
  }
  return exports;
}
