// Directory entries. Every function's first arguments are a volume and a directory's inode. None counts links.
#include <errno.h>

#include "binding.h"

// A damaged directory could name its blocks again and again.
#define ENTRIES_MAX (1 << 23)
#define DOT_ENTRIES_SIZE 24

// By name, because libext2fs does not tell these apart in a directory that lies in its inode.
static bool is_listed(const struct ext2_dir_entry *entry) {
  int length = ext2fs_dirent_name_len(entry);
  return entry->inode && (length > 2 || memcmp(entry->name, "..", length) != 0);
}

static int list_entry(ext2_ino_t directory, int kind, struct ext2_dir_entry *entry, int offset, int size, char *block,
                      void *state) {
  (void)directory, (void)kind, (void)offset, (void)size, (void)block;
  List *list = state;
  if (!is_listed(entry)) return 0;
  list_add_string(list, entry->name, ext2fs_dirent_name_len(entry));
  list_add_number(list, entry->inode);
  list_add_number(list, ext2fs_dirent_file_type(entry));
  return list->length / 3 > ENTRIES_MAX ? DIRENT_ABORT : 0;
}

// [name, inode, type, …], without "." and "..".
static napi_value entries(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t directory = take_inode(call);
  List list = list_create(call);
  TRY(ext2fs_dir_iterate2(fs, directory, 0, NULL, list_entry, &list));
  TRY(list.length / 3 > ENTRIES_MAX ? E2BIG : 0);
  return list.array;
}

// Adds a block with the given bytes to the end of a directory.
static errcode_t append_block(ext2_filsys fs, ext2_ino_t directory, blk64_t logical, char *bytes) {
  blk64_t count = 1, physical;
  struct ext2_inode inode;
  errcode_t error = append_extent(fs, directory, logical, &count, &physical);
  if (!error) error = ext2fs_write_dir_block4(fs, physical, bytes, 0, directory);
  if (!error) error = ext2fs_read_inode(fs, directory, &inode);
  if (error) return error;
  inode.i_size = (logical + 1) * FS_BLOCK_SIZE;
  return ext2fs_write_inode(fs, directory, &inode);
}

// (…, parent): gives a new directory its first block.
static napi_value start_directory(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t directory = take_inode(call), parent = take_inode(call);
  char *block;
  TRY(ext2fs_new_dir_block(fs, directory, parent, &block));
  errcode_t error = append_block(fs, directory, 0, block);
  ext2fs_free_mem(&block);
  TRY(error);
  return NULL;
}

// Makes a directory of one block into a hash tree of one leaf. libext2fs can add to such a tree but not start one,
// and without it each new entry would search the whole directory.
static errcode_t index_directory(ext2_filsys fs, ext2_ino_t directory, struct ext2_inode *inode) {
  _Alignas(8) char root[FS_BLOCK_SIZE], leaf[FS_BLOCK_SIZE];
  blk64_t physical;
  errcode_t error = ext2fs_bmap2(fs, directory, inode, NULL, 0, 0, NULL, &physical);
  if (!error) error = ext2fs_read_dir_block4(fs, physical, root, 0, directory);
  if (error) return error;

  // The leaf is the old block, with "." and ".." joined into free space.
  struct ext2_dir_entry *dot_dot = (void *)(root + DOT_ENTRIES_SIZE / 2);
  memcpy(leaf, root, sizeof leaf);
  memset(leaf, 0, DOT_ENTRIES_SIZE);
  ((struct ext2_dir_entry *)leaf)->rec_len = DOT_ENTRIES_SIZE / 2 + dot_dot->rec_len;

  memset(root + DOT_ENTRIES_SIZE, 0, sizeof root - DOT_ENTRIES_SIZE);
  dot_dot->rec_len = sizeof root - DOT_ENTRIES_SIZE / 2;
  struct ext2_dx_root_info info = {.hash_version = fs->super->s_def_hash_version, .info_length = sizeof info};
  size_t start = DOT_ENTRIES_SIZE + sizeof info;
  struct ext2_dx_entry first = {.block = 1};
  // The count and the limit take the place of the first entry's hash.
  struct ext2_dx_countlimit count = {.limit = (sizeof root - start) / sizeof first, .count = 1};
  memcpy(root + DOT_ENTRIES_SIZE, &info, sizeof info);
  memcpy(root + start, &first, sizeof first);
  memcpy(root + start, &count, sizeof count);

  inode->i_flags |= EXT2_INDEX_FL;
  error = ext2fs_write_inode(fs, directory, inode);
  if (!error) error = ext2fs_write_dir_block4(fs, physical, root, 0, directory);
  return error ? error : append_block(fs, directory, 1, leaf);
}

// (…, name, inode, type), for a name that the directory does not have.
static napi_value add_entry(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t directory = take_inode(call);
  char name[256];
  take_name(call, name);
  ext2_ino_t number = take_inode(call);
  int type = take_integer(call, 1, EXT2_FT_MAX - 1);
  TRY(0);
  errcode_t error = ext2fs_link(fs, directory, name, number, type);
  if (error == EXT2_ET_DIR_NO_SPACE) {
    struct ext2_inode inode;
    TRY(ext2fs_read_inode(fs, directory, &inode));
    TRY(inode.i_size == FS_BLOCK_SIZE ? index_directory(fs, directory, &inode) : error);
    error = ext2fs_link(fs, directory, name, number, type);
  }
  TRY(error);
  return NULL;
}

typedef struct {
  const uint8_t *doomed, *end;
  struct ext2_dir_entry *previous;
} Removal;

static int remove_entry(ext2_ino_t directory, int kind, struct ext2_dir_entry *entry, int offset, int size, char *block,
                        void *state) {
  (void)directory, (void)kind, (void)size, (void)block;
  Removal *removal = state;
  if (offset == 0) removal->previous = NULL;
  if (!is_listed(entry) || removal->doomed == removal->end || !*removal->doomed++) {
    removal->previous = entry;
    return 0;
  }
  entry->inode = 0;
  if (removal->previous) removal->previous->rec_len += entry->rec_len;
  else removal->previous = entry;
  return DIRENT_CHANGED;
}

// (…, flags): in one pass, removes each entry whose byte is set, counting as `entries` lists them.
static napi_value remove_entries(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t directory = take_inode(call);
  Bytes flags = take_bytes(call);
  TRY(0);
  Removal removal = {flags.data, flags.data + flags.length, NULL};
  TRY(ext2fs_dir_iterate2(fs, directory, DIRENT_FLAG_INCLUDE_EMPTY, NULL, remove_entry, &removal));
  return NULL;
}

const Function directory_functions[] = {
    {"entries", entries},
    {"startDirectory", start_directory},
    {"addEntry", add_entry},
    {"removeEntries", remove_entries},
    {0},
};
