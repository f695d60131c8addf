import { existsSync } from "node:fs";
import { mkdir, mkdtempDisposable, rename, stat } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { run } from "../../packages/oci-lazy/test/support/programs.ts";
import type { BenchContext } from "../row.ts";

const PACKAGES =
  "python3,python3-pandas,python3-scipy,python3-matplotlib,build-essential,git,curl,default-jre-headless";
/** The upper layers. The first has all the rest. */
const UPPER_LAYERS = [["usr/lib/gcc", "usr/include"], ["usr/lib/jvm"], ["usr/lib/python3", "usr/lib/python3.11"]];

/** Gives a layout with the tag `bench`: Debian with compilers, Java and scientific Python, in four gzip layers. */
export async function realImage({ small, directory, note }: BenchContext): Promise<string> {
  if (small) return smallImage(directory);
  const cache = process.env.VARVE_CACHE_DIR ?? tmpdir();
  const layout = join(cache, "bench-image-1");
  if (existsSync(layout)) return layout;
  note("building the image from Debian's packages, once; this takes minutes");
  await using scratch = await mkdtempDisposable(join(cache, "bench-image-"));
  const root = join(scratch.path, "root");
  await run("mmdebstrap", ["--variant=apt", `--include=${PACKAGES}`, "bookworm", root]);
  const selections = [[...UPPER_LAYERS.flat().map((path) => `--exclude=./${path}`), "."], ...UPPER_LAYERS];
  const tars = selections.map((_, index) => join(scratch.path, `${index}.tar`));
  let total = 0;
  for (const [index, selection] of selections.entries()) {
    await run("tar", ["--create", "--xattrs", "--numeric-owner", "--file", tars[index], "-C", root, ...selection]);
    total += (await stat(tars[index])).size;
  }
  if (total < 2 ** 30) throw new Error(`The image has ${total} bytes, and the benchmarks call for 1 GiB.`);
  await rename(await assemble(scratch.path, tars), layout);
  return layout;
}

/** This machine's Python, with only the files that it opens to start. */
async function smallImage(directory: string): Promise<string> {
  const script = `
import os, sys
files = {getattr(module, "__file__", None) for module in sys.modules.values()}
files |= {line.split()[-1] for line in open("/proc/self/maps") if "/" in line}
print("\\n".join(file for file in files if file))`;
  const opened = (await run("/usr/bin/python3", ["-I", "-S", "-c", script])).trim().split("\n");
  const linked = (await run("ldd", ["/usr/bin/python3"])).match(/\/\S+/g) ?? [];
  const tar = join(directory, "python.tar");
  const files = ["/usr/bin/python3", ...opened, ...linked];
  await run("tar", ["--create", "--dereference", "--hard-dereference", "--file", tar, ...files]);
  await mkdir(join(directory, "small"));
  return assemble(join(directory, "small"), [tar]);
}

async function assemble(directory: string, tars: string[]): Promise<string> {
  const layout = join(directory, "layout");
  await run("umoci", ["init", "--layout", layout]);
  await run("umoci", ["new", "--image", `${layout}:bench`]);
  for (const tar of tars) await run("umoci", ["raw", "add-layer", "--image", `${layout}:bench`, tar]);
  return layout;
}
