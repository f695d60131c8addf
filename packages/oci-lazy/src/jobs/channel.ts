import { readSync, writeSync } from "node:fs";
import { LRUCache } from "lru-cache";
import type { Device } from "../ext4/volume.ts";
import { CHANNEL_FD, type JobMessage, type JobStart } from "./protocol.ts";

/** Metadata lies in runs, so one round trip fetches several blocks. */
const CLUSTER_SIZE = 32 * 1024;
const CLUSTERS_MAX = 1024;
const PARENT_PID = process.ppid;

/** Nobody is left to report to, or to want the result. */
function orphaned(): never {
  process.exit(1);
}

/** For long work that has nothing to say on the channel, and so would not notice. */
export function exitIfOrphaned(): void {
  if (process.ppid !== PARENT_PID) orphaned();
}

export function receiveStart(): JobStart {
  const pieces: Buffer[] = [];
  while (pieces.at(-1)?.at(-1) !== 0x0a) {
    const piece = Buffer.allocUnsafe(64 * 1024);
    pieces.push(piece.subarray(0, readSync(CHANNEL_FD, piece) || orphaned()));
  }
  return JSON.parse(Buffer.concat(pieces).toString());
}

export function send(message: JobMessage): void {
  const line = Buffer.from(`${JSON.stringify(message)}\n`);
  for (let sent = 0; sent < line.length; ) sent += writeSync(CHANNEL_FD, line, sent);
}

/** A stack that the parent has open. libext2fs cannot await, so this blocks while the parent reads. */
export class ParentDevice implements Device {
  readonly #device: number;
  readonly #size: number;
  readonly #clusters = new LRUCache<number, Buffer>({ max: CLUSTERS_MAX });

  constructor(device: number, size: number) {
    this.#device = device;
    this.#size = size;
  }

  /** Past the end, where a file system grows to, it reads zeros. */
  read(position: number, length: number, target: Uint8Array): void {
    for (let done = 0; done < length; ) {
      const skipped = (position + done) % CLUSTER_SIZE;
      const start = position + done - skipped;
      done += (this.#clusters.get(start) ?? this.#fetch(start)).copy(target, done, skipped, skipped + length - done);
    }
  }

  #fetch(position: number): Buffer {
    const cluster = Buffer.alloc(CLUSTER_SIZE);
    const length = Math.min(CLUSTER_SIZE, this.#size - position);
    if (length > 0) send({ read: { device: this.#device, position, length } });
    for (let filled = 0; filled < length; )
      filled += readSync(CHANNEL_FD, cluster, filled, length - filled, null) || orphaned();
    this.#clusters.set(position, cluster);
    return cluster;
  }
}
