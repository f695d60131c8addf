import { mkdir, rm, statfs } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { output, run } from "../test/support/run.ts";

const SIZE = "24G";
const REFILL_MS = 100;
/** The server gives up a reserve of its own as soon as the disk is full. */
const FULL_BELOW_BYTES = 64 * 2 ** 20;

/** An ext4 file system in a sparse file, which can be filled without taking the host's space. */
export class Disk implements AsyncDisposable {
  readonly path: string;

  private constructor(path: string) {
    this.path = path;
  }

  static async mount(directory: string): Promise<Disk> {
    const [image, path] = [join(directory, "disk.img"), join(directory, "disk")];
    await mkdir(path);
    await output("mke2fs", ["-q", "-t", "ext4", "-m", "0", "-E", "lazy_journal_init", image, SIZE]);
    await output("mount", ["-o", "loop,discard,noinit_itable", image, path]);
    return new Disk(path);
  }

  /** Takes all the free space, and whatever is freed meanwhile. */
  async fill(lastingMs: number): Promise<void> {
    const filler = join(this.path, "filler");
    await mkdir(filler);
    await using _emptying = { [Symbol.asyncDispose]: () => rm(filler, { recursive: true }) };
    const end = performance.now() + lastingMs;
    let leastFreeBytes = Number.POSITIVE_INFINITY;
    for (let piece = 0; performance.now() < end; piece++) {
      // It fails, and keeps what it got.
      if ((await this.#freeBytes()) > 0) await run("fallocate", ["-l", SIZE, join(filler, `${piece}`)]);
      leastFreeBytes = Math.min(leastFreeBytes, await this.#freeBytes());
      await setTimeout(REFILL_MS);
    }
    if (leastFreeBytes > FULL_BELOW_BYTES) throw new Error(`The disk did not fill: ${leastFreeBytes} bytes were free.`);
  }

  async #freeBytes(): Promise<number> {
    const { bavail, bsize } = await statfs(this.path);
    return bavail * bsize;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await output("umount", ["--lazy", this.path]);
  }
}
