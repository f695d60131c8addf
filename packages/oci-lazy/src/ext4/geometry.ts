export const BLOCK_SIZE = 4096;
export const GROUP_BLOCKS = 32768;
export const GROUP_INODES = 8192;
/** File systems are made and grown in whole groups of 128 MiB. */
export const GROUP_SIZE = GROUP_BLOCKS * BLOCK_SIZE;
/** 2 TiB, the most that an overlaybd device holds. */
export const GROUPS_MAX = 16384;
export const ROOT_INODE = 2;

/** ext4's numbers for the types in a directory entry. */
export const FileType = { file: 1, directory: 2, character: 3, block: 4, fifo: 5, socket: 6, symlink: 7 } as const;
export type FileTypeName = keyof typeof FileType;

export const TYPE_MASK = 0o170000;
export const TYPE_MODES: Readonly<Record<FileTypeName, number>> = {
  file: 0o100000,
  directory: 0o040000,
  character: 0o020000,
  block: 0o060000,
  fifo: 0o010000,
  socket: 0o140000,
  symlink: 0o120000,
};
