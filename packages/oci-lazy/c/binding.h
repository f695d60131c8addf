// What the files of the libext2fs binding share. Names and other byte strings cross as Latin-1 strings.
#pragma once

#include <ext2fs/ext2fs.h>
#include <node_api.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "on-disk structures are filled in directly");

#define FS_BLOCK_SIZE 4096
#define FS_INODE_SIZE 256
#define ARGUMENTS_MAX 8

// A file system on a device whose reads and writes are JavaScript functions.
typedef struct {
  ext2_filsys fs;
  napi_env env;
  napi_ref read, write, buffer;
  uint8_t *bytes;
  size_t capacity;
} Volume;

// One call from JavaScript. Arguments are taken in order, and a bad one throws and sets `failed`.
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
  napi_value (*run)(Call *call);
} Function;

// Each list ends with an empty entry.
extern const Function volume_functions[], inode_functions[], directory_functions[];
extern struct struct_io_manager device_manager;
// The name to open a volume by with `device_manager`.
void device_name(Volume *volume, char name[static 32]);

// Throws, unless a device's own exception is on its way. The error's code is that of libext2fs, as a name.
napi_value fail(Call *call, errcode_t error);

// Inside a function that JavaScript calls: returns with an exception if an argument was bad or `step` fails.
#define TRY(step)                                    \
  do {                                               \
    if (call->failed) return NULL;                   \
    errcode_t try_error = (step);                    \
    if (try_error) return fail(call, try_error);     \
  } while (0)

napi_value take_value(Call *call);
int64_t take_integer(Call *call, int64_t min, int64_t max);
Bytes take_bytes(Call *call);
// A byte string of 1 to 255 bytes.
void take_name(Call *call, char name[static 256]);
Volume *take_volume(Call *call);
ext2_filsys take_file_system(Call *call);
ext2_ino_t take_inode(Call *call);

napi_value give_volume(Call *call, Volume *volume);
napi_value give_numbers(Call *call, const double *numbers, size_t count);

// An array that is being filled.
typedef struct {
  napi_env env;
  napi_value array;
  uint32_t length;
} List;

List list_create(Call *call);
void list_add_number(List *list, double number);
void list_add_string(List *list, const char *bytes, size_t length);

// Maps up to `count` free blocks after all that an inode has, and says where and how many they are.
errcode_t append_extent(ext2_filsys fs, ext2_ino_t number, blk64_t logical, blk64_t *count, blk64_t *physical);
