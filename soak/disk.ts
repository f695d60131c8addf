import { mkdir, rm, statfs } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { output, run } from "../test/support/run.ts";

const SIZE = "24G";
const REFILL_MS = 100;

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
    for (let piece = 0; performance.now() < end; piece++) {
      // It fails, and keeps what it got.
      if ((await statfs(this.path)).bavail > 0) await run("fallocate", ["-l", SIZE, join(filler, `${piece}`)]);
      await setTimeout(REFILL_MS);
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await output("umount", ["--lazy", this.path]);
  }
}
