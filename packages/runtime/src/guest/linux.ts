// The guest kernel's interface on x86-64.
import { constants } from "node:os";

export const SYS = {
  read: 0,
  write: 1,
  open: 2,
  close: 3,
  stat: 4,
  fstat: 5,
  lstat: 6,
  ioctl: 16,
  pread: 17,
  pwrite: 18,
  dup2: 33,
  getpid: 39,
  sendfile: 40,
  socket: 41,
  connect: 42,
  setsockopt: 54,
  execve: 59,
  kill: 62,
  fcntl: 72,
  fsync: 74,
  ftruncate: 77,
  chdir: 80,
  rename: 82,
  mkdir: 83,
  unlink: 87,
  symlink: 88,
  readlink: 89,
  chmod: 90,
  fchmod: 91,
  fchown: 93,
  lchown: 94,
  setuid: 105,
  setgid: 106,
  setsid: 112,
  setgroups: 116,
  mknod: 133,
  statfs: 137,
  sync: 162,
  mount: 165,
  umount2: 166,
  sethostname: 170,
  setxattr: 188,
  getxattr: 191,
  listxattr: 194,
  flistxattr: 196,
  fremovexattr: 199,
  getdents: 217,
  clock_settime: 227,
  inotify_add_watch: 254,
  inotify_rm_watch: 255,
  openat: 257,
  mkdirat: 258,
  fchownat: 260,
  newfstatat: 262,
  unlinkat: 263,
  renameat: 264,
  linkat: 265,
  readlinkat: 267,
  fchmodat: 268,
  utimensat: 280,
  fallocate: 285,
  pipe2: 293,
  inotify_init1: 294,
  syncfs: 306,
  statx: 332,
  open_tree: 428,
  move_mount: 429,
  fsopen: 430,
  fsconfig: 431,
  fsmount: 432,
  close_range: 436,
  openat2: 437,
  mount_setattr: 442,
  fchmodat2: 452,
} as const;

export const ERRNO: typeof constants.errno = constants.errno;

export const O = {
  RDONLY: 0,
  WRONLY: 1,
  RDWR: 2,
  CREAT: 0o100,
  EXCL: 0o200,
  NOCTTY: 0o400,
  NONBLOCK: 0o4000,
  DIRECTORY: 0o200000,
  NOFOLLOW: 0o400000,
  CLOEXEC: 0o2000000,
  TMPFILE: 0o20200000,
} as const;

/** Whatever lies at a path, opening it so neither waits for a peer nor takes a terminal. */
export const O_SAFE = O.CLOEXEC | O.NONBLOCK | O.NOCTTY;

export const AT = { FDCWD: -100, SYMLINK_NOFOLLOW: 0x100, REMOVEDIR: 0x200, EMPTY_PATH: 0x1000 } as const;
export const OPEN_TREE_CLONE = 1;
export const MOVE_MOUNT_F_EMPTY_PATH = 4;
export const MNT_DETACH = 2;
/** For a descriptor on a mounted ext4. */
export const FS_IOCTL = { FREEZE: 0xc0045877, THAW: 0xc0045878, RESIZE: 0x40086610, SHUTDOWN: 0x8004587d } as const;
export const PATH_MAX = 4096;
export const STAT_BYTES = 144;
export const STATFS_BYTES = 120;

export type FileKind = "file" | "directory" | "symlink" | "other";

export interface FileStatus {
  readonly kind: FileKind;
  /** With the bits for the type. */
  readonly mode: number;
  readonly uid: number;
  readonly gid: number;
  readonly size: number;
  readonly modifiedAt: Date;
}

const KINDS: Record<number, FileKind> = { 4: "directory", 8: "file", 10: "symlink" };
/** The years 1 to 9999, which every format for times can hold. */
const SECONDS = { min: -62135596800, max: 253402300799 };

export const kindOf = (type: number): FileKind => KINDS[type] ?? "other";
const clamp = (value: bigint, min: number, max: number): number => Math.min(max, Math.max(min, Number(value)));

export function parseStat(bytes: Buffer): FileStatus {
  const mode = bytes.readUInt32LE(24);
  const seconds = clamp(bytes.readBigInt64LE(88), SECONDS.min, SECONDS.max);
  return {
    kind: kindOf(mode >>> 12),
    mode,
    uid: bytes.readUInt32LE(28),
    gid: bytes.readUInt32LE(32),
    size: clamp(bytes.readBigInt64LE(48), 0, Number.MAX_SAFE_INTEGER),
    modifiedAt: new Date(seconds * 1000 + clamp(bytes.readBigInt64LE(96), 0, 999_999_999) / 1e6),
  };
}

export function longs(...values: number[]): Buffer {
  return Buffer.from(new BigInt64Array(values.map(BigInt)).buffer);
}
