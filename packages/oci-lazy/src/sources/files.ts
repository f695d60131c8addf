import { readSync } from "node:fs";
import { mkdtempDisposable, open, stat, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { ifExists } from "@varve/native/portable";
import { ImageError, quoted } from "../errors.ts";
import { decompressed, detectCompression, MAGIC_SIZE } from "../oci/compression.ts";
import { type Bytes, collect, fileBytes } from "../oci/content.ts";
import { TarMembers } from "../tar/members.ts";

/** For an archive that is compressed as a whole, and so must be unpacked to be read. */
const UNPACKED_SIZE_MAX = 256 * 2 ** 30;

/** The files of a directory or an archive. */
export interface Files {
  /** Gives `undefined` unless there is such a regular file. */
  find(name: string): Promise<{ size: number; bytes(): Bytes } | undefined>;
}

export async function* bytesOf(files: Files, name: string, image: string): AsyncGenerator<Uint8Array> {
  const file = await files.find(name);
  if (!file) throw new ImageError("IMAGE_INVALID", `${image} is incomplete: the file ${quoted(name)} is missing.`);
  yield* file.bytes();
}

export async function directoryFiles(directory: string): Promise<Files> {
  const status = await ifExists(stat(directory));
  if (!status) throw new ImageError("IMAGE_NOT_FOUND", `The OCI layout ${directory} was not found.`);
  if (!status.isDirectory()) {
    throw new ImageError(
      "IMAGE_BAD_REFERENCE",
      `${directory} is a file. Name it with oci-archive: or docker-archive:.`,
    );
  }
  return {
    async find(name) {
      const path = join(directory, name);
      const file = await ifExists(stat(path));
      return file?.isFile() ? { size: file.size, bytes: () => fileBytes(path) } : undefined;
    },
  };
}

/** Reads a tar's members in place. A compressed archive or a pipe is first copied to a file that `cleanup` removes. */
export async function archiveFiles(
  archive: string,
  cleanup: AsyncDisposableStack,
  signal?: AbortSignal,
): Promise<Files> {
  const status = await ifExists(stat(archive));
  if (!status) throw new ImageError("IMAGE_NOT_FOUND", `The archive ${archive} was not found.`);
  if (status.isDirectory())
    throw new ImageError("IMAGE_BAD_REFERENCE", `${archive} is a directory. Name it with oci:.`);
  const head = status.isFile() && (await collect(fileBytes(archive, 0, MAGIC_SIZE), MAGIC_SIZE, archive));
  let path = archive;
  if (!head || detectCompression(head, archive) !== "none") {
    path = join(cleanup.use(await mkdtempDisposable(join(tmpdir(), "varve-archive-"))).path, "archive.tar");
    await using input = await open(archive);
    await writeFile(path, limited(decompressed(input.createReadStream(), archive), archive), { signal });
  }
  await using file = await open(path);
  let members: TarMembers;
  try {
    members = new TarMembers((await file.stat()).size, (position, target) => readSync(file.fd, target, { position }));
  } catch (error) {
    throw error instanceof ImageError ? new ImageError(error.code, `Cannot read ${archive}: ${error.message}.`) : error;
  }
  return {
    async find(name) {
      const member = members.find(name);
      return member && { size: member.size, bytes: () => fileBytes(path, member.position, member.size) };
    },
  };
}

async function* limited(bytes: Bytes, archive: string): AsyncGenerator<Uint8Array> {
  let size = 0;
  for await (const piece of bytes) {
    size += piece.length;
    if (size > UNPACKED_SIZE_MAX) {
      throw new ImageError("IMAGE_LIMIT", `${archive} expands past the limit of 256 GiB. Decompress it first.`);
    }
    yield piece;
  }
}
