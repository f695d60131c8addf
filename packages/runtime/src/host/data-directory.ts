import {
  closeSync,
  constants,
  ftruncateSync,
  mkdirSync,
  openSync,
  readFileSync,
  realpathSync,
  writeSync,
} from "node:fs";
import { join } from "node:path";
import { tryLock } from "@varve/native";
import { messageOf } from "@varve/native/portable";
import { RuntimeError } from "../errors.ts";

const LOCK_FILE = "server.lock";

/** A server's own directory. Holding one of these is holding its lock. */
export class DataDirectory implements Disposable {
  readonly root: string;
  readonly records: string;
  /** Captured layers and states, and copies of published ones. */
  readonly blobs: string;
  /** A folder for each VM: its sockets, log and writable layer. */
  readonly machines: string;
  /** Emptied at every start. */
  readonly scratch: string;
  readonly block: string;
  readonly network: string;
  readonly defaultRepository: string;
  readonly #lock: number;

  private constructor(root: string, lock: number) {
    this.root = root;
    this.#lock = lock;
    this.records = join(root, "records.sqlite");
    this.blobs = join(root, "blobs");
    this.machines = join(root, "machines");
    this.scratch = join(root, "scratch");
    this.block = join(root, "block");
    this.network = join(root, "network");
    this.defaultRepository = join(root, "repository");
  }

  static lock(path: string): DataDirectory {
    using undo = new DisposableStack();
    try {
      mkdirSync(path, { recursive: true, mode: 0o700 });
      const root = realpathSync(path);
      const fd = undo.adopt(openSync(join(root, LOCK_FILE), constants.O_RDWR | constants.O_CREAT, 0o600), closeSync);
      if (!tryLock(fd)) {
        throw new RuntimeError(
          "DATA_DIRECTORY_BUSY",
          `Another server (process ${readFileSync(fd, "utf8").trim()}) holds ${root}. Stop it, or choose another --data-dir.`,
        );
      }
      // Written over the last holder's, so that a full disk cannot keep the server from starting.
      ftruncateSync(fd, writeSync(fd, `${process.pid}\n`, 0));
      const directory = new DataDirectory(root, fd);
      for (const folder of [directory.blobs, directory.machines, directory.scratch]) {
        mkdirSync(folder, { recursive: true, mode: 0o700 });
      }
      undo.move();
      return directory;
    } catch (cause) {
      if (cause instanceof RuntimeError) throw cause;
      const message = `Cannot use the data directory ${path}: ${messageOf(cause)}. Choose another --data-dir.`;
      throw new RuntimeError("HOST_UNFIT", message, { cause });
    }
  }

  /** The process that holds the directory at `path`, if one does. */
  static holderOf(path: string): number | undefined {
    using cleanup = new DisposableStack();
    const fd = cleanup.adopt(openSync(join(path, LOCK_FILE), "r"), closeSync);
    return tryLock(fd) ? undefined : Number(readFileSync(fd, "utf8"));
  }

  [Symbol.dispose](): void {
    closeSync(this.#lock);
  }
}
