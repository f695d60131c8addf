import { spawn } from "node:child_process";
import { on, once } from "node:events";
import { mkdir, mkdtempDisposable, readFile } from "node:fs/promises";
import { connect } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { expect, test } from "vitest";
import { eventually } from "./support/guests.ts";
import { processesOf } from "./support/leftovers.ts";
import { whyNoMinio } from "./support/minio.ts";

const [NFS, MOUNT] = [100_003, 100_005];
const [MNT, READ, WRITE, CREATE] = [1, 6, 7, 8];
const REPLY_HEADER_BYTES = 28;
const CRASHES = 3;

const words = (...values: number[]): Buffer => Buffer.from(Uint32Array.from(values).buffer).swap32();
const opaque = (data: Buffer): Buffer => Buffer.concat([words(data.length), data, Buffer.alloc(-data.length & 3)]);
const handleAt = (reply: Buffer, at: number): Buffer => opaque(reply.subarray(at + 4, at + 4 + reply.readUInt32BE(at)));

/** An emulated guest is too slow to keep rclone busy, so this speaks NFS itself. */
function nfsClient(port: number) {
  const socket = connect(port, "127.0.0.1").setNoDelay();
  const replies = on(socket, "data", { close: ["close"] });
  return async (program: number, procedure: number, ...parts: Buffer[]): Promise<Buffer> => {
    const call = Buffer.concat([words(1, 0, 2, program, 3, procedure, 0, 0, 0, 0), ...parts]);
    socket.write(Buffer.concat([words(2 ** 31 + call.length), call]));
    let reply = Buffer.alloc(0);
    while (reply.length < 4 || reply.length < 4 + (reply.readUInt32BE() % 2 ** 31))
      reply = Buffer.concat([reply, (await replies.next()).value[0]]);
    return reply.subarray(REPLY_HEADER_BYTES);
  };
}

// rclone comes from the same place as MinIO.
test.skipIf(whyNoMinio())(`a crash under a busy workspace loses no written file ${whyNoMinio() ?? ""}`, async () => {
  await using outer = await mkdtempDisposable(join(tmpdir(), "varve-workspace-"));
  const [folder, directory] = [join(outer.path, "export"), join(outer.path, "shared")];
  await mkdir(directory);
  for (let round = 0; round <= CRASHES; round++) {
    const program = join(import.meta.dirname, "support/workspace-host.ts");
    const host = spawn(process.execPath, [program, folder, directory], { stdio: ["ignore", "pipe", "inherit"] });
    using _crash = { [Symbol.dispose]: () => void host.kill("SIGKILL") };
    const port = Number(String(await once(host.stdout, "data")));
    if (round > 0) expect(await readFile(join(directory, `file-${round - 1}`), "utf8")).toBe("data");
    if (round === CRASHES) break;

    const call = nfsClient(port);
    const root = handleAt(await call(MOUNT, MNT, opaque(Buffer.from("/"))), 4);
    const file = handleAt(await call(NFS, CREATE, root, opaque(Buffer.from(`file-${round}`)), Buffer.alloc(28)), 8);
    await call(NFS, WRITE, file, words(0, 0, 4, 2), opaque(Buffer.from("data")));
    const readForEver = async (): Promise<never> => {
      for (;;) await call(NFS, READ, file, words(0, 0, 4));
    };
    readForEver().catch(() => {});
    await setTimeout(100);
  }
  await eventually(() => expect(processesOf(outer.path)).toEqual([]));
});
