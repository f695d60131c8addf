// What the model says that a guest holds, and how a guest is asked.
import assert from "node:assert/strict";
import { createHash, hash } from "node:crypto";
import type { Sandbox } from "e2b";
import { OUTSIDE } from "../test/support/network.ts";

export const DISK = "/soak";
export const MEMORY = "/dev/shm/soak";
export const VOLUME = "/mnt/volume";
export const KEYS = ["a", "b", "c"] as const;
export const PORT = 8080;
export const ROOT = { user: "root" } as const;

const FILE_BYTES_MAX = 600_000;

/** The seed of each file, by its path. */
export type Contents = ReadonlyMap<string, number>;

/** One seed in eight gives zeros, which layers store in another way. */
export function bytesOf(seed: number): Buffer<ArrayBuffer> {
  const outputLength = 1 + (seed % FILE_BYTES_MAX);
  if (seed % 8 === 0) return Buffer.alloc(outputLength);
  return Buffer.from(createHash("shake128", { outputLength }).update(`${seed}`).digest());
}

export const digestOf = (bytes: Uint8Array): string => hash("md5", bytes);

export function without(contents: Contents, directory: string): Contents {
  return new Map([...contents].filter(([path]) => !path.startsWith(`${directory}/`)));
}

export function assertBytes(actual: Uint8Array, seed: number, what: string): void {
  const describe = (bytes: Uint8Array): string => `${what}: ${bytes.length} bytes, ${digestOf(bytes)}`;
  assert.equal(describe(actual), describe(bytesOf(seed)));
}

export async function sh(sandbox: Sandbox, command: string): Promise<string> {
  return (await sandbox.commands.run(command, { ...ROOT, timeoutMs: 0 })).stdout.trim();
}

/** Direct reads reach the layers, and not the guest's cache. */
const SURVEY = `
for f in ${DISK}/* ${VOLUME}/*; do
  [ ! -f $f ] || echo "$(busybox dd if=$f bs=1M iflag=direct status=none | busybox md5sum | busybox head -c 32)  $f"
done
set -- ${MEMORY}/*; [ ! -f $1 ] || busybox md5sum "$@"
busybox wget -qO /dev/null ${OUTSIDE.public} 2>/dev/null && echo online || echo offline`;

export const survey = (sandbox: Sandbox): Promise<string> => sh(sandbox, SURVEY);

/** Fails on a file that differs, is missing or should not be there, and on the wrong network policy. */
export function assertSurvey(found: string, contents: Contents, online: boolean): void {
  const files = [...contents].map(([path, seed]) => `${digestOf(bytesOf(seed))}  ${path}`);
  assert.deepEqual(found.split("\n").sort(), [...files, online ? "online" : "offline"].sort());
}
