import { readFileSync } from "node:fs";
import { pack } from "tar-stream";

/** A tar of executable files and symbolic links. */
export function layer(
  files: Record<string, string | Buffer>,
  links: Record<string, string> = {},
): AsyncIterable<Uint8Array> {
  const tar = pack();
  const mtime = new Date(0);
  for (const [name, content] of Object.entries(files)) tar.entry({ name, mode: 0o755, mtime }, content);
  for (const [name, linkname] of Object.entries(links)) tar.entry({ name, type: "symlink", linkname, mtime });
  tar.finalize();
  return tar as AsyncIterable<Uint8Array>;
}

/** No bash, no users, and not even /etc. */
export function busybox(): AsyncIterable<Uint8Array> {
  return layer({ "bin/busybox": readFileSync("/bin/busybox") }, { "bin/sh": "busybox" });
}
