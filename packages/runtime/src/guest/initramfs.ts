import { readFile } from "node:fs/promises";
import { basename, join } from "node:path";
import { codeOf } from "@varve/native/portable";
import { RuntimeError } from "../errors.ts";

const AGENT_PATH = join(import.meta.dirname, "../../build/varve-agent");
/** One that `modules.dep` does not list is taken to be built in. */
const MODULES = [
  "virtio_mmio",
  "virtio_console",
  "virtio_blk",
  "virtio_balloon",
  "virtio_net",
  "vmw_vsock_virtio_transport",
  "ext4",
];

interface Member {
  readonly name: string;
  readonly mode: number;
  readonly content?: Buffer;
}

/** The kernel's `newc` cpio format, with no times or owners, so that equal members give equal bytes. */
function archive(members: readonly Member[]): Buffer {
  const padded = (bytes: Buffer): Buffer => Buffer.concat([bytes, Buffer.alloc(-bytes.length & 3)]);
  return Buffer.concat(
    [...members, { name: "TRAILER!!!", mode: 0 }].flatMap(
      ({ name, mode, content = Buffer.alloc(0) }: Member, index) => {
        const fields = [index + 1, mode, 0, 0, 1, 0, content.length, 0, 0, 0, 0, Buffer.byteLength(name) + 1, 0];
        const header = `070701${fields.map((field) => field.toString(16).padStart(8, "0")).join("")}${name}\0`;
        return [padded(Buffer.from(header)), padded(content)];
      },
    ),
  );
}

/** Each after those that it needs. */
function modulesToLoad(modulesDep: string): string[] {
  const lines = modulesDep.split("\n").map((line) => line.split(/:?\s+|:$/).filter(Boolean));
  const nameOf = (path = ""): string =>
    basename(path)
      .replace(/\.ko.*/, "")
      .replaceAll("-", "_");
  return [...new Set(MODULES.flatMap((name) => lines.find(([path]) => nameOf(path) === name)?.toReversed() ?? []))];
}

async function readAgent(): Promise<Buffer> {
  try {
    return await readFile(AGENT_PATH);
  } catch (cause) {
    if (codeOf(cause) !== "ENOENT") throw cause;
    throw new RuntimeError("HOST_UNFIT", `The guest agent ${AGENT_PATH} is not built. Run 'varve setup'.`, { cause });
  }
}

/** The agent as `/init`, and the modules that it needs to reach the disk and the host. */
export async function buildInitramfs(kernelDirectory: string): Promise<Buffer> {
  const directory = join(kernelDirectory, "modules");
  const paths = modulesToLoad(await readFile(join(directory, "modules.dep"), "utf8"));
  const modules = paths.map(async (path, index) => ({
    name: `modules/${String(index).padStart(2, "0")}-${basename(path)}`,
    mode: 0o100644,
    content: await readFile(join(directory, path)),
  }));
  const init = readAgent().then((content) => ({ name: "init", mode: 0o100755, content }));
  return archive([{ name: "modules", mode: 0o40755 }, ...(await Promise.all([init, ...modules]))]);
}
