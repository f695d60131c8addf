#include "binding.h"

#include <errno.h>

static const napi_type_tag VOLUME_TAG = {0x7661727665657874, 0x34766f6c756d6531};

static const char *code_of(errcode_t error) {
  switch (error) {
    case EXT2_ET_EA_NO_SPACE: return "EXT4_ATTRIBUTES_TOO_LARGE";
    case EXT2_ET_DIR_NO_SPACE: return "EXT4_DIRECTORY_FULL";
    case EXT2_ET_BLOCK_ALLOC_FAIL:
    case EXT2_ET_INODE_ALLOC_FAIL: return "EXT4_FULL";
    default: return "EXT4_FAILED";
  }
}

napi_value fail(Call *call, errcode_t error) {
  bool pending = false;
  napi_is_exception_pending(call->env, &pending);
  if (!pending) napi_throw_error(call->env, code_of(error), error_message(error));
  call->failed = true;
  return NULL;
}

napi_value take_value(Call *call) { return call->arguments[call->next++]; }

int64_t take_integer(Call *call, int64_t min, int64_t max) {
  double number;
  if (napi_get_value_double(call->env, take_value(call), &number) == napi_ok && number >= (double)min &&
      number <= (double)max) {
    return (int64_t)number;
  }
  fail(call, ERANGE);
  return min;
}

Bytes take_bytes(Call *call) {
  napi_typedarray_type type;
  size_t length;
  void *data;
  if (napi_get_typedarray_info(call->env, take_value(call), &type, &length, &data, NULL, NULL) == napi_ok &&
      type == napi_uint8_array) {
    return (Bytes){length ? data : (void *)"", length};
  }
  fail(call, EINVAL);
  return (Bytes){NULL, 0};
}

void take_name(Call *call, char name[static 256]) {
  napi_value value = take_value(call);
  size_t length = 0;
  napi_get_value_string_latin1(call->env, value, NULL, 0, &length);
  if (length == 0 || length > 255 || napi_get_value_string_latin1(call->env, value, name, 256, NULL) != napi_ok ||
      strlen(name) != length) {
    fail(call, ENAMETOOLONG);
  }
}

Volume *take_volume(Call *call) {
  napi_value value = take_value(call);
  bool tagged = false;
  Volume *volume = NULL;
  napi_check_object_type_tag(call->env, value, &VOLUME_TAG, &tagged);
  if (tagged) napi_unwrap(call->env, value, (void **)&volume);
  if (volume && volume->fs) return volume;
  fail(call, EBADF);
  return NULL;
}

ext2_filsys take_file_system(Call *call) {
  Volume *volume = take_volume(call);
  return volume ? volume->fs : NULL;
}

ext2_ino_t take_inode(Call *call) { return (ext2_ino_t)take_integer(call, 1, UINT32_MAX); }

// A volume lasts as long as its process, which does one job. So nothing frees it.
napi_value give_volume(Call *call, Volume *volume) {
  napi_value object = NULL;
  napi_create_object(call->env, &object);
  napi_type_tag_object(call->env, object, &VOLUME_TAG);
  napi_wrap(call->env, object, volume, NULL, NULL, NULL);
  return object;
}

List list_create(Call *call) {
  List list = {.env = call->env};
  napi_create_array(call->env, &list.array);
  return list;
}

void list_add_number(List *list, double number) {
  napi_value value;
  if (napi_create_double(list->env, number, &value) == napi_ok) {
    napi_set_element(list->env, list->array, list->length++, value);
  }
}

void list_add_string(List *list, const char *bytes, size_t length) {
  napi_value value;
  if (napi_create_string_latin1(list->env, length ? bytes : "", length, &value) == napi_ok) {
    napi_set_element(list->env, list->array, list->length++, value);
  }
}

napi_value give_numbers(Call *call, const double *numbers, size_t count) {
  List list = list_create(call);
  for (size_t at = 0; at < count; at++) list_add_number(&list, numbers[at]);
  return list.array;
}

static napi_value enter(napi_env env, napi_callback_info info) {
  Call call = {.env = env};
  size_t count = ARGUMENTS_MAX;
  const Function *function;
  if (napi_get_cb_info(env, info, &count, call.arguments, NULL, (void **)&function) != napi_ok) return NULL;
  return function->run(&call);
}

NAPI_MODULE_INIT() {
  initialize_ext2_error_table();
  const Function *lists[] = {volume_functions, inode_functions, directory_functions};
  for (size_t at = 0; at < sizeof lists / sizeof *lists; at++) {
    for (const Function *function = lists[at]; function->name; function++) {
      napi_value value;
      napi_create_function(env, function->name, NAPI_AUTO_LENGTH, enter, (void *)function, &value);
      napi_set_named_property(env, exports, function->name, value);
    }
  }
  return exports;
}
