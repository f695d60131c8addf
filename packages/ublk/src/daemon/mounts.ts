import { mkdirSync, readdirSync } from "node:fs";
import { basename, join } from "node:path";
import { mountFile, unmountFile } from "../fuse/mount.ts";
import type { Keeper } from "./keeper.ts";
import type { DeviceRecord } from "./records.ts";

const PREFIX = "fuse ";

/**
 * The daemon's FUSE files, whose connections the keeper holds too. The daemon never looks into one, not even with `stat`:
 * a thread that waits for its own process could not be killed.
 */
export class Mounts {
  readonly directory: string;
  readonly #keeper: Keeper;

  constructor(root: string, keeper: Keeper) {
    this.directory = join(root, "devices");
    this.#keeper = keeper;
    mkdirSync(this.directory, { recursive: true });
  }

  /** The connection, if it has survived. */
  find(path: string): number | undefined {
    return this.#keeper.get(PREFIX + basename(path));
  }

  mount(path: string, { kind, upper }: Pick<DeviceRecord, "kind" | "upper">): number {
    // QEMU before 8.2 opens a memory file for writing even to map it privately.
    const readOnly = kind === "disk" && upper === undefined;
    return this.#keeper.keep(PREFIX + basename(path), mountFile(path, readOnly));
  }

  async unmount(path: string): Promise<void> {
    this.#keeper.drop(PREFIX + basename(path));
    await unmountFile(path);
  }

  /** Removes the mounts that are not wanted, and those whose connection is lost. */
  async sweep(wanted: readonly string[]): Promise<void> {
    const connected = this.#keeper.names().filter((name) => name.startsWith(PREFIX));
    const names = new Set([...readdirSync(this.directory), ...connected.map((name) => name.slice(PREFIX.length))]);
    for (const name of names) {
      const path = join(this.directory, name);
      if (!wanted.includes(path) || this.find(path) === undefined) await this.unmount(path);
    }
  }
}
