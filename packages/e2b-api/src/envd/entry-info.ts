import type { MessageInitShape } from "@bufbuild/protobuf";
import { timestampFromDate } from "@bufbuild/protobuf/wkt";
import type { FileEntry, GuestUser } from "@varve/runtime";
import { type EntryInfoSchema, FileType } from "./gen/filesystem_pb.ts";

/** A file's metadata is its extended attributes under this prefix. */
export const METADATA_PREFIX = "user.e2b.";

export type EntryInfo = MessageInitShape<typeof EntryInfoSchema>;

const TYPES = {
  file: FileType.FILE,
  directory: FileType.DIRECTORY,
  symlink: FileType.SYMLINK,
  other: FileType.UNSPECIFIED,
};

/** As Go prints a mode, which is what envd's clients get. */
function permissionsOf(mode: number): string {
  const type = { 1: "p", 2: "D", 4: "d", 6: "D", 10: "L", 12: "S" }[mode >>> 12] ?? "";
  const flags = [mode & 0o4000 && "u", mode & 0o2000 && "g", mode >>> 12 === 2 && "c", mode & 0o1000 && "t"];
  const bits = [..."rwxrwxrwx"].map((letter, index) => (mode & (0o400 >> index) ? letter : "-"));
  return (type + flags.filter(Boolean).join("") || "-") + bits.join("");
}

export function entryInfoOf(entry: FileEntry, { accounts }: GuestUser): EntryInfo {
  const target = entry.link?.status ?? entry;
  return {
    name: entry.name,
    type: TYPES[target.kind],
    path: entry.path,
    size: BigInt(entry.size),
    mode: target.mode & 0o777,
    permissions: permissionsOf(entry.mode),
    owner: accounts.userName(entry.uid),
    group: accounts.groupName(entry.gid),
    modifiedTime: timestampFromDate(entry.modifiedAt),
    symlinkTarget: entry.link?.target,
    metadata: Object.fromEntries(entry.attributes),
    isSymlink: entry.kind === "symlink",
  };
}
