// Making, opening, growing and closing a file system. Sizes are in whole block groups of 128 MiB.
#include <errno.h>
#include <malloc.h>

#include "binding.h"

#define BLOCKS_PER_GROUP (8 * FS_BLOCK_SIZE)
#define INODES_PER_GROUP 8192
#define GROUPS_MAX 16384
#define JOURNAL_BLOCKS_PER_GROUP 1024
#define JOURNAL_BLOCKS_MAX 16384
// Stands in for the clock, so that one input always gives the same bytes. To libext2fs, 0 would mean the real clock.
#define FIXED_TIME 1

// libext2fs writes out blocks that it allocated and filled only in part, as when it splits a directory's leaf. Left
// alone, the rest would hold this process's memory, and differ from run to run. glibc fills what it hands out with the
// complement of this byte.
static void zero_allocations(bool on) { mallopt(M_PERTURB, on ? 0xff : 0); }

// Takes the device's buffer, and its functions to read into that buffer and to write from it.
static Volume *take_device(Call *call) {
  napi_value buffer = call->arguments[call->next];
  Bytes bytes = take_bytes(call);
  Volume *volume = calloc(1, sizeof *volume);
  if (!volume || bytes.length == 0 || napi_create_reference(call->env, buffer, 1, &volume->buffer) ||
      napi_create_reference(call->env, take_value(call), 1, &volume->read) ||
      napi_create_reference(call->env, take_value(call), 1, &volume->write)) {
    free(volume);
    fail(call, EINVAL);
    return NULL;
  }
  volume->env = call->env;
  volume->bytes = bytes.data;
  volume->capacity = bytes.length;
  return volume;
}

// Places the tables of the groups from `first` on in blocks that `taken` has free. Those were never written, so they
// read as zeros, and the kernel has nothing to initialise.
static errcode_t allocate_tables(ext2_filsys fs, dgrp_t first, ext2fs_block_bitmap taken) {
  for (dgrp_t group = first; group < fs->group_desc_count; group++) {
    errcode_t error = ext2fs_allocate_group_table(fs, group, taken);
    if (error) return error;
    ext2fs_mark_block_bitmap2(fs->block_map, ext2fs_block_bitmap_loc(fs, group));
    ext2fs_mark_block_bitmap2(fs->block_map, ext2fs_inode_bitmap_loc(fs, group));
    ext2fs_mark_block_bitmap_range2(fs->block_map, ext2fs_inode_table_loc(fs, group), fs->inode_blocks_per_group);
    ext2fs_bg_flags_set(fs, group, EXT2_BG_INODE_ZEROED);
    ext2fs_group_desc_csum_set(fs, group);
  }
  return 0;
}

// (buffer, read, write, groups, uuid): a file system whose reserved inodes, the root among them, are taken but blank.
static napi_value format(Call *call) {
  Volume *volume = take_device(call);
  int64_t groups = take_integer(call, 1, GROUPS_MAX);
  Bytes uuid = take_bytes(call);
  struct ext2_super_block parameters = {
      .s_rev_level = EXT2_DYNAMIC_REV,
      .s_log_block_size = 2,
      .s_inode_size = FS_INODE_SIZE,
      .s_inodes_count = groups * INODES_PER_GROUP,
      .s_log_groups_per_flex = 4,
      .s_default_mount_opts = EXT2_DEFM_XATTR_USER | EXT2_DEFM_ACL,
      .s_feature_compat = EXT2_FEATURE_COMPAT_EXT_ATTR | EXT2_FEATURE_COMPAT_DIR_INDEX,
      // With meta_bg each run of groups holds its own descriptors, so growing moves nothing, here or in a guest.
      .s_feature_incompat = EXT2_FEATURE_INCOMPAT_FILETYPE | EXT2_FEATURE_INCOMPAT_META_BG |
                            EXT3_FEATURE_INCOMPAT_EXTENTS | EXT4_FEATURE_INCOMPAT_64BIT | EXT4_FEATURE_INCOMPAT_FLEX_BG,
      .s_feature_ro_compat = EXT2_FEATURE_RO_COMPAT_SPARSE_SUPER | EXT2_FEATURE_RO_COMPAT_LARGE_FILE |
                             EXT4_FEATURE_RO_COMPAT_HUGE_FILE | EXT4_FEATURE_RO_COMPAT_GDT_CSUM |
                             EXT4_FEATURE_RO_COMPAT_DIR_NLINK | EXT4_FEATURE_RO_COMPAT_EXTRA_ISIZE,
  };
  ext2fs_blocks_count_set(&parameters, groups * BLOCKS_PER_GROUP);
  char name[32];
  device_name(volume, name);
  TRY(uuid.length == sizeof parameters.s_uuid ? 0 : EINVAL);
  zero_allocations(true);
  TRY(ext2fs_initialize(name, EXT2_FLAG_64BITS, &parameters, &device_manager, &volume->fs));

  ext2_filsys fs = volume->fs;
  fs->now = fs->super->s_mkfs_time = fs->super->s_lastcheck = FIXED_TIME;
  fs->super->s_max_mnt_count = -1;
  fs->super->s_def_hash_version = EXT2_HASH_HALF_MD4;
  fs->super->s_flags = EXT2_FLAGS_SIGNED_HASH;
  memcpy(fs->super->s_uuid, uuid.data, uuid.length);
  memcpy(fs->super->s_hash_seed, uuid.data, uuid.length);
  TRY(allocate_tables(fs, 0, fs->block_map));
  for (ext2_ino_t number = 1; number < EXT2_FIRST_INODE(fs->super); number++) {
    ext2fs_inode_alloc_stats2(fs, number, +1, number == EXT2_ROOT_INO);
  }
  // The journal's blocks were never written either, so they need no clearing and take no room in the layer.
  int64_t journal_blocks = groups * JOURNAL_BLOCKS_PER_GROUP;
  TRY(ext2fs_add_journal_inode2(fs, journal_blocks < JOURNAL_BLOCKS_MAX ? journal_blocks : JOURNAL_BLOCKS_MAX, 0,
                                EXT2_MKJOURNAL_LAZYINIT | EXT2_MKJOURNAL_NO_MNT_CHECK));
  return give_volume(call, volume);
}

// (buffer, read, write, writable)
static napi_value open_volume(Call *call) {
  Volume *volume = take_device(call);
  bool writable = take_integer(call, 0, 1);
  char name[32];
  device_name(volume, name);
  int flags = EXT2_FLAG_64BITS | EXT2_FLAG_SKIP_MMP | (writable ? EXT2_FLAG_RW | EXT2_FLAG_MASTER_SB_ONLY : 0);
  zero_allocations(writable);
  TRY(ext2fs_open2(name, NULL, flags, 0, 0, &device_manager, &volume->fs));
  volume->fs->now = FIXED_TIME;
  volume->fs->default_bitmap_type = EXT2FS_BMAP64_RBTREE;
  if (writable) TRY(ext2fs_read_bitmaps(volume->fs));
  return give_volume(call, volume);
}

static errcode_t resize_structures(ext2_filsys fs, dgrp_t groups) {
  size_t old_size = (size_t)fs->desc_blocks * fs->blocksize;
  blk64_t blocks = (blk64_t)groups * BLOCKS_PER_GROUP;
  fs->group_desc_count = groups;
  fs->desc_blocks = ext2fs_div_ceil(groups, EXT2_DESC_PER_BLOCK(fs->super));
  fs->super->s_inodes_count = groups * INODES_PER_GROUP;
  ext2fs_blocks_count_set(fs->super, blocks);
  size_t new_size = (size_t)fs->desc_blocks * fs->blocksize;
  errcode_t error = ext2fs_resize_mem(old_size, new_size, &fs->group_desc);
  if (error) return error;
  memset((char *)fs->group_desc + old_size, 0, new_size - old_size);
  error = ext2fs_resize_inode_bitmap2(fs->super->s_inodes_count, fs->super->s_inodes_count, fs->inode_map);
  return error ? error : ext2fs_resize_block_bitmap2(blocks - 1, blocks - 1, fs->block_map);
}

// (volume, groups), for a file system that `format` made.
static napi_value grow(Call *call) {
  ext2_filsys fs = take_file_system(call);
  dgrp_t first = fs ? fs->group_desc_count : 0;
  dgrp_t groups = take_integer(call, first + 1, GROUPS_MAX);
  TRY(resize_structures(fs, groups));
  for (dgrp_t group = first; group < groups; group++) {
    // The count that comes back leaves room for the tables, but placing them subtracts them again.
    blk_t free_blocks = ext2fs_reserve_super_and_bgd(fs, group, fs->block_map) + 2 + fs->inode_blocks_per_group;
    ext2fs_bg_flags_set(fs, group, EXT2_BG_INODE_UNINIT | (group + 1 < groups ? EXT2_BG_BLOCK_UNINIT : 0));
    ext2fs_bg_free_blocks_count_set(fs, group, free_blocks);
    ext2fs_bg_free_inodes_count_set(fs, group, INODES_PER_GROUP);
    ext2fs_bg_itable_unused_set(fs, group, INODES_PER_GROUP);
    ext2fs_free_blocks_count_add(fs->super, free_blocks);
    fs->super->s_free_inodes_count += INODES_PER_GROUP;
  }
  ext2fs_block_bitmap taken;
  TRY(ext2fs_copy_bitmap(fs->block_map, &taken));
  ext2fs_mark_block_bitmap_range2(taken, 0, first * BLOCKS_PER_GROUP);
  errcode_t error = allocate_tables(fs, first, taken);
  ext2fs_free_block_bitmap(taken);
  TRY(error);
  fs->flags &= ~EXT2_FLAG_MASTER_SB_ONLY;
  ext2fs_mark_super_dirty(fs);
  ext2fs_mark_bb_dirty(fs);
  ext2fs_mark_ib_dirty(fs);
  return NULL;
}

// (volume): [block size, blocks, free blocks, free inodes]
static napi_value usage(Call *call) {
  ext2_filsys fs = take_file_system(call);
  TRY(0);
  double numbers[] = {fs->blocksize, ext2fs_blocks_count(fs->super), ext2fs_free_blocks_count(fs->super),
                      fs->super->s_free_inodes_count};
  return give_numbers(call, numbers, 4);
}

// (volume): writes what is pending.
static napi_value close_volume(Call *call) {
  Volume *volume = take_volume(call);
  TRY(0);
  if (volume->fs->flags & EXT2_FLAG_RW) {
    for (dgrp_t group = 0; group < volume->fs->group_desc_count; group++) ext2fs_group_desc_csum_set(volume->fs, group);
  }
  TRY(ext2fs_close_free(&volume->fs));
  zero_allocations(false);
  return NULL;
}

const Function volume_functions[] = {
    {"format", format}, {"open", open_volume}, {"grow", grow}, {"usage", usage}, {"close", close_volume}, {0},
};
