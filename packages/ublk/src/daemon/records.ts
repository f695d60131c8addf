import {
  appendFileSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import type { LayerLocation } from "@varve/oci-lazy";
import type { Bay, DeviceKind, FrontEnd } from "../devices.ts";
import { DeviceError } from "../errors.ts";

const FORMAT_VERSION = 1;
const FILE_BYTES_MAX = 1 << 20;
const PRIVATE = { mode: 0o600 };

export interface DeviceRecord {
  /** Names the device among those of this boot. Never zero. */
  readonly serial: number;
  readonly worker: number;
  readonly kind: DeviceKind;
  /** A drive's, with the serial of its rack, whose worker, front end and path it shares. */
  readonly bay?: Bay & { readonly serial: number };
  readonly frontEnd: FrontEnd;
  readonly path: string;
  readonly ublkId?: number;
  readonly size: number;
  readonly lowers: readonly LayerLocation[];
  /** The `markOf` each lower, where it is known. */
  readonly marks: readonly (string | null)[];
  readonly upper?: string;
  readonly patient?: boolean;
  readonly waitsForSpace?: boolean;
  /** Equal for read-only stacks that may share a device. */
  readonly sharingKey?: string;
  /** The last snapshot. Without `empty`, it may or may not have happened. */
  readonly snapshot?: { readonly operation: string; readonly path: string; readonly empty?: boolean };
}

export interface AttachmentRecord {
  readonly id: string;
  readonly label?: string;
  readonly device: DeviceRecord;
}

function lastWholeLine(text: string): (AttachmentRecord & { version: number }) | undefined {
  for (const line of text.split("\n").reverse()) {
    try {
      return JSON.parse(line);
    } catch {
      // A full disk cut it short, and the request that wrote it failed.
    }
  }
  return undefined;
}

/**
 * What the next daemon needs to take the devices back: a file for each attachment, whose last whole line counts.
 *
 * Devices end with the boot, so nothing is synced. Changes are appended because ext4 starts writeback when a file is
 * replaced, and a detach only unlinks, so that it works on a full disk.
 */
export class Records {
  readonly #directory: string;

  constructor(root: string) {
    const bootId = readFileSync("/proc/sys/kernel/random/boot_id", "utf8").trim();
    const parent = join(root, "attachments");
    this.#directory = join(parent, bootId);
    mkdirSync(this.#directory, { recursive: true });
    for (const boot of readdirSync(parent)) if (boot !== bootId) rmSync(join(parent, boot), { recursive: true });
  }

  /** Oldest device first. */
  load(): AttachmentRecord[] {
    const records: AttachmentRecord[] = [];
    for (const name of readdirSync(this.#directory)) {
      const path = join(this.#directory, name);
      const record = lastWholeLine(readFileSync(path, "utf8"));
      if (record && record.version > FORMAT_VERSION) {
        throw new DeviceError("DEVICE_VERSION", `${path} is from a newer release. Start that release's daemon.`);
      }
      if (record?.id === name) records.push(record);
      else rmSync(path);
    }
    return records.sort((a, b) => a.device.serial - b.device.serial);
  }

  save(record: AttachmentRecord): void {
    const path = join(this.#directory, record.id);
    const line = `\n${JSON.stringify({ version: FORMAT_VERSION, ...record })}`;
    if ((statSync(path, { throwIfNoEntry: false })?.size ?? 0) < FILE_BYTES_MAX) appendFileSync(path, line, PRIVATE);
    else {
      writeFileSync(`${path}.new`, line, PRIVATE);
      renameSync(`${path}.new`, path);
    }
  }

  remove(id: string): void {
    rmSync(join(this.#directory, id), { force: true });
  }
}
