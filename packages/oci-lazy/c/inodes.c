// Inodes, their blocks and their extended attributes. Every function's first arguments are a volume and an inode.
#include <errno.h>

#include "binding.h"

// A whole inode on disk, with the attributes that follow its fields.
typedef union {
  struct ext2_inode small;
  struct ext2_inode_large large;
  uint8_t bytes[FS_INODE_SIZE];
} Inode;

static errcode_t read_inode(ext2_filsys fs, ext2_ino_t number, Inode *inode) {
  memset(inode, 0, sizeof *inode);
  return ext2fs_read_inode_full(fs, number, &inode->small, sizeof *inode);
}

static errcode_t write_inode(ext2_filsys fs, ext2_ino_t number, Inode *inode) {
  return ext2fs_write_inode_full(fs, number, &inode->small, sizeof *inode);
}

// (volume, number or 0 for the lowest free one, mode): [number], of an empty inode with one link.
static napi_value create(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t number = take_integer(call, 0, EXT2_ROOT_INO);
  int mode = take_integer(call, 0, UINT16_MAX);
  if (number == 0) {
    TRY(ext2fs_new_inode(fs, 0, mode, NULL, &number));
    ext2fs_inode_alloc_stats2(fs, number, +1, LINUX_S_ISDIR(mode));
  }
  Inode inode;
  memset(&inode, 0, sizeof inode);
  inode.large.i_mode = mode;
  inode.large.i_links_count = 1;
  inode.large.i_extra_isize = sizeof inode.large - EXT2_GOOD_OLD_INODE_SIZE;
  if (LINUX_S_ISREG(mode) || LINUX_S_ISDIR(mode)) {
    // Opening the extents of a blank inode gives it an empty tree.
    ext2_extent_handle_t handle;
    TRY(ext2fs_extent_open2(fs, number, &inode.small, &handle));
    ext2fs_extent_free(handle);
  }
  TRY(write_inode(fs, number, &inode));
  return give_numbers(call, &(double){number}, 1);
}

// Frees an inode and all that it holds.
static napi_value destroy(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t number = take_inode(call);
  Inode inode;
  TRY(ext2fs_free_ext_attr(fs, number, NULL));
  TRY(read_inode(fs, number, &inode));
  if (inode.small.i_flags & EXT4_EXTENTS_FL) TRY(ext2fs_punch(fs, number, &inode.small, NULL, 0, ~0ULL));
  ext2fs_inode_alloc_stats2(fs, number, -1, LINUX_S_ISDIR(inode.small.i_mode));
  memset(&inode, 0, sizeof inode);
  TRY(write_inode(fs, number, &inode));
  return NULL;
}

// [mode, uid, gid, links, size, seconds, nanoseconds, body]. The body is what an inode without blocks holds in place
// of their map: a short symbolic link's target, or a device's number.
static napi_value status(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t number = take_inode(call);
  Inode inode;
  TRY(read_inode(fs, number, &inode));
  struct ext2_inode_large *fields = &inode.large;
  size_t fields_size = EXT2_GOOD_OLD_INODE_SIZE + fields->i_extra_isize;
  uint32_t extra = inode_includes(fields_size, i_mtime_extra) ? fields->i_mtime_extra : 0;
  double numbers[] = {
      fields->i_mode,
      (uint32_t)fields->osd2.linux2.l_i_uid_high << 16 | fields->i_uid,
      (uint32_t)fields->osd2.linux2.l_i_gid_high << 16 | fields->i_gid,
      fields->i_links_count,
      EXT2_I_SIZE(fields),
      (int32_t)fields->i_mtime + ((int64_t)(extra & EXT4_EPOCH_MASK) << 32),
      extra >> EXT4_EPOCH_BITS,
  };
  List list = {call->env, give_numbers(call, numbers, 7), 7};
  bool has_body = !(fields->i_flags & EXT4_EXTENTS_FL);
  list_add_string(&list, (char *)fields->i_block, has_body ? sizeof fields->i_block : 0);
  return list.array;
}

// (…, mode, uid, gid, seconds, nanoseconds). The one time serves as all four.
static napi_value set_metadata(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t number = take_inode(call);
  uint16_t mode = take_integer(call, 0, UINT16_MAX);
  uint32_t uid = take_integer(call, 0, UINT32_MAX), gid = take_integer(call, 0, UINT32_MAX);
  int64_t seconds = take_integer(call, INT32_MIN, INT32_MAX + (3LL << 32));
  uint32_t nanoseconds = take_integer(call, 0, 999999999);
  Inode inode;
  TRY(read_inode(fs, number, &inode));
  struct ext2_inode_large *fields = &inode.large;
  fields->i_mode = mode;
  fields->i_uid = uid, fields->osd2.linux2.l_i_uid_high = uid >> 16;
  fields->i_gid = gid, fields->osd2.linux2.l_i_gid_high = gid >> 16;
  fields->i_atime = fields->i_ctime = fields->i_crtime = fields->i_mtime = seconds;
  fields->i_atime_extra = fields->i_ctime_extra = fields->i_crtime_extra = fields->i_mtime_extra =
      nanoseconds << EXT4_EPOCH_BITS | (seconds - (int32_t)seconds) >> 32;
  TRY(write_inode(fs, number, &inode));
  return NULL;
}

// (…, links)
static napi_value set_links(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t number = take_inode(call);
  uint16_t links = take_integer(call, 1, EXT2_LINK_MAX);
  Inode inode;
  TRY(read_inode(fs, number, &inode));
  inode.small.i_links_count = links;
  TRY(write_inode(fs, number, &inode));
  return NULL;
}

// (…, size, body): the body is empty for an inode with blocks.
static napi_value set_content(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t number = take_inode(call);
  int64_t size = take_integer(call, 0, (int64_t)UINT32_MAX * FS_BLOCK_SIZE);
  Bytes body = take_bytes(call);
  Inode inode;
  TRY(body.length < sizeof inode.small.i_block ? 0 : EINVAL);
  TRY(read_inode(fs, number, &inode));
  memcpy(inode.small.i_block, body.data, body.length);
  TRY(ext2fs_inode_size_set(fs, &inode.small, size));
  TRY(write_inode(fs, number, &inode));
  return NULL;
}

static bool is_past_last_extent(errcode_t error) {
  return error == EXT2_ET_EXTENT_NO_NEXT || error == EXT2_ET_NO_CURRENT_NODE;
}

static errcode_t map_at_end(ext2_extent_handle_t handle, struct ext2fs_extent *added) {
  struct ext2fs_extent last;
  errcode_t error = ext2fs_extent_get(handle, EXT2_EXTENT_LAST_LEAF, &last);
  if (is_past_last_extent(error)) return ext2fs_extent_insert(handle, 0, added);
  if (error) return error;
  if (last.e_lblk + last.e_len == added->e_lblk && last.e_pblk + last.e_len == added->e_pblk &&
      last.e_len + added->e_len <= EXT_INIT_MAX_LEN) {
    last.e_len += added->e_len;
    return ext2fs_extent_replace(handle, 0, &last);
  }
  error = ext2fs_extent_insert(handle, EXT2_EXTENT_INSERT_AFTER, added);
  return error ? error : ext2fs_extent_fix_parents(handle);
}

errcode_t append_extent(ext2_filsys fs, ext2_ino_t number, blk64_t logical, blk64_t *count, blk64_t *physical) {
  Inode inode;
  ext2_extent_handle_t handle;
  errcode_t error = read_inode(fs, number, &inode);
  // The lowest free blocks, so that a layer's files lie in the order in which they came.
  if (!error) error = ext2fs_new_range(fs, 0, 0, *count, NULL, physical, count);
  if (!error) error = ext2fs_extent_open2(fs, number, &inode.small, &handle);
  if (error) return error;
  ext2fs_block_alloc_stats_range(fs, *physical, *count, +1);
  error = map_at_end(handle, &(struct ext2fs_extent){.e_lblk = logical, .e_pblk = *physical, .e_len = *count});
  ext2fs_extent_free(handle);
  if (!error) error = ext2fs_iblk_add_blocks(fs, &inode.small, *count);
  return error ? error : write_inode(fs, number, &inode);
}

// (…, logical block, most blocks): [physical block, blocks]
static napi_value append(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t number = take_inode(call);
  blk64_t logical = take_integer(call, 0, UINT32_MAX - 1), physical;
  blk64_t count = take_integer(call, 1, EXT_INIT_MAX_LEN);
  TRY(append_extent(fs, number, logical, &count, &physical));
  return give_numbers(call, (double[]){physical, count}, 2);
}

// [logical block, physical block, blocks, …] of the written extents, or undefined for an inode without extents.
static napi_value extents(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t number = take_inode(call);
  Inode inode;
  ext2_extent_handle_t handle;
  TRY(read_inode(fs, number, &inode));
  if (!(inode.small.i_flags & EXT4_EXTENTS_FL)) return NULL;
  TRY(ext2fs_extent_open2(fs, number, &inode.small, &handle));
  List list = list_create(call);
  struct ext2fs_extent extent;
  blk64_t end = 0;
  errcode_t error = ext2fs_extent_get(handle, EXT2_EXTENT_ROOT, &extent);
  for (; !error; error = ext2fs_extent_get(handle, EXT2_EXTENT_NEXT_LEAF, &extent)) {
    if (!(extent.e_flags & EXT2_EXTENT_FLAGS_LEAF)) continue;
    // A damaged tree could name one leaf again and again.
    if (extent.e_lblk < end || extent.e_len == 0) break;
    end = extent.e_lblk + extent.e_len;
    if (extent.e_flags & EXT2_EXTENT_FLAGS_UNINIT) continue;
    list_add_number(&list, extent.e_lblk);
    list_add_number(&list, extent.e_pblk);
    list_add_number(&list, extent.e_len);
  }
  ext2fs_extent_free(handle);
  if (!is_past_last_extent(error)) TRY(error ? error : EXT2_ET_EXTENT_LEAF_BAD);
  return list.array;
}

// (…, position, target): [bytes read]
static napi_value read_file(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t number = take_inode(call);
  int64_t position = take_integer(call, 0, 1LL << 53);
  Bytes target = take_bytes(call);
  ext2_file_t file;
  unsigned int count = 0;
  TRY(ext2fs_file_open(fs, number, 0, &file));
  errcode_t error = ext2fs_file_llseek(file, position, EXT2_SEEK_SET, NULL);
  if (!error) error = ext2fs_file_read(file, target.data, target.length, &count);
  ext2fs_file_close(file);
  TRY(error);
  return give_numbers(call, &(double){count}, 1);
}

static int list_attribute(char *name, char *value, size_t length, void *list) {
  list_add_string(list, name, strlen(name));
  list_add_string(list, value, length);
  return 0;
}

// [name, value, …]
static napi_value attributes(Call *call) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t number = take_inode(call);
  List list = list_create(call);
  struct ext2_xattr_handle *handle;
  if (fs && !ext2fs_has_feature_xattr(fs->super)) return list.array;
  TRY(ext2fs_xattrs_open(fs, number, &handle));
  errcode_t error = ext2fs_xattrs_read(handle);
  if (!error) error = ext2fs_xattrs_iterate(handle, list_attribute, &list);
  ext2fs_xattrs_close(&handle);
  TRY(error);
  return list.array;
}

static napi_value change_attribute(Call *call, bool removing) {
  ext2_filsys fs = take_file_system(call);
  ext2_ino_t number = take_inode(call);
  char name[256];
  take_name(call, name);
  Bytes value = removing ? (Bytes){0} : take_bytes(call);
  struct ext2_xattr_handle *handle;
  TRY(ext2fs_xattrs_open(fs, number, &handle));
  errcode_t error = ext2fs_xattrs_read(handle);
  if (!error && removing) error = ext2fs_xattr_remove(handle, name);
  if (!error && !removing) error = ext2fs_xattr_set(handle, name, value.data, value.length);
  ext2fs_xattrs_close(&handle);
  TRY(error);
  return NULL;
}

// (…, name, value)
static napi_value set_attribute(Call *call) { return change_attribute(call, false); }

// (…, name)
static napi_value remove_attribute(Call *call) { return change_attribute(call, true); }

const Function inode_functions[] = {
    {"create", create},
    {"destroy", destroy},
    {"status", status},
    {"setMetadata", set_metadata},
    {"setLinks", set_links},
    {"setContent", set_content},
    {"append", append},
    {"extents", extents},
    {"read", read_file},
    {"attributes", attributes},
    {"setAttribute", set_attribute},
    {"removeAttribute", remove_attribute},
    {0},
};
