// A machine whose disk keeps only the promises that POSIX makes. At a power loss, each sector, each file's length and
// each name takes, independently, any value that it has had since it was last synced. A failed sync drops its writes.
import { dirname } from "node:path";
import { setImmediate } from "node:timers/promises";
import { ioError } from "../packages/overlaybd/src/errors.ts";
import type { FileSystem, WritableFile } from "../packages/overlaybd/src/io/file-system.ts";
import type { Random } from "./random.ts";

const SECTOR = 512;

export type Fault = "ENOSPC" | "EIO" | "stop";

/** A value, and those that the disk may hold instead. The first is durable. */
class History<T> {
  #versions: { value: T; time: number }[];
  current: T;

  constructor(value: T) {
    this.#versions = [{ value, time: 0 }];
    this.current = value;
  }

  set(value: T, time: number): void {
    this.#versions.push({ value, time });
    this.current = value;
  }

  sync(time: number): void {
    this.#versions.splice(
      0,
      this.#versions.findLastIndex((version) => version.time <= time),
    );
  }

  /** What was written may or may not have arrived, and no later sync will settle which. */
  failSync(random: Random): void {
    this.#versions = [{ value: random.pick(this.#versions).value, time: 0 }];
  }

  losePower(random: Random): void {
    this.failSync(random);
    this.current = this.#versions[0].value;
  }
}

class Inode {
  /** `undefined` is a hole. */
  readonly sectors = new Map<number, History<Buffer | undefined>>();
  readonly size = new History(0);

  get histories(): History<unknown>[] {
    return [this.size, ...this.sectors.values()];
  }

  read(position: number, length: number, target: Uint8Array, offset: number): void {
    if (position + length > this.size.current) throw new Error("The engine read past the end of a file.");
    target.fill(0, offset, offset + length);
    for (let at = position; at < position + length; at += SECTOR - (at % SECTOR)) {
      const end = Math.min(SECTOR, (at % SECTOR) + position + length - at);
      this.sectors.get(Math.floor(at / SECTOR))?.current?.copy(target, offset + at - position, at % SECTOR, end);
    }
  }

  write(position: number, bytes: Uint8Array, time: number): void {
    for (let at = position; at < position + bytes.length; at += SECTOR - (at % SECTOR)) {
      const history = this.sectors.get(Math.floor(at / SECTOR)) ?? new History<Buffer | undefined>(undefined);
      const sector = history.current ? Buffer.from(history.current) : Buffer.alloc(SECTOR);
      sector.set(bytes.subarray(at - position, at - position + SECTOR - (at % SECTOR)), at % SECTOR);
      history.set(sector, time);
      this.sectors.set(Math.floor(at / SECTOR), history);
    }
    if (bytes.length > 0 && position + bytes.length > this.size.current) this.size.set(position + bytes.length, time);
  }

  punch(start: number, end: number, time: number): void {
    for (const [sector, history] of this.sectors) {
      if (history.current && sector * SECTOR >= start && sector * SECTOR < end) history.set(undefined, time);
    }
  }
}

export class SimulatedMachine {
  /** Whether a "stop" fault has struck. Every call then fails until `restart`. */
  stopped = false;
  /** Whether a file's sync has failed in this boot. */
  syncFailed = false;
  /** How many faults have struck. */
  faults = 0;
  /** Counts restarts. */
  process = 0;
  readonly #random: Random;
  readonly #names = new Map<string, History<Inode | undefined>>();
  #syncs: (() => void)[] = [];
  #planned: { fault: Fault; calls: number } | undefined;
  #time = 0;
  #boots = 0;

  constructor(random: Random) {
    this.#random = random;
  }

  /** Makes a later call that changes the disk fail, after `calls` more have passed. */
  plan(fault: Fault, calls: number): void {
    this.#planned = { fault, calls };
  }

  /** Ends the process and, with `powerLoss`, loses what was not synced. */
  restart(powerLoss: boolean): void {
    this.process++;
    this.#syncs = [];
    this.stopped = false;
    if (!powerLoss) return;
    this.#boots++;
    this.syncFailed = false;
    for (const name of this.#names.values()) name.losePower(this.#random);
    for (const inode of new Set([...this.#names.values()].map((name) => name.current))) {
      for (const history of inode?.histories ?? []) history.losePower(this.#random);
      inode?.punch(inode.size.current, Number.POSITIVE_INFINITY, 0);
    }
  }

  /** Syncs end only here, so that a seed decides what overlaps with them. */
  async step(): Promise<void> {
    await setImmediate();
    this.#syncs.splice(this.#random.below(Math.max(this.#syncs.length, 1)), 1)[0]?.();
  }

  async complete<T>(work: Promise<T>): Promise<T> {
    let settled = false;
    const settle = (): void => {
      settled = true;
    };
    work.then(settle, settle);
    await setImmediate();
    for (let steps = 0; !settled; steps++) {
      if (steps > 100_000) throw new Error("The engine hangs.");
      await this.step();
    }
    return work;
  }

  /** Adds a durable file. */
  install(path: string, bytes: Uint8Array): void {
    const inode = new Inode();
    inode.write(0, bytes, 0);
    for (const history of inode.histories) history.sync(0);
    this.#names.set(path, new History<Inode | undefined>(inode));
  }

  /** The system as the present process sees it. */
  get files(): FileSystem {
    const process = this.process;
    const find = (path: string): Inode | undefined => this.#names.get(path)?.current;
    const bind = (path: string, inode: Inode | undefined): void => {
      const name = this.#names.get(path) ?? new History<Inode | undefined>(undefined);
      name.set(inode, ++this.#time);
      this.#names.set(path, name);
    };
    const within = (directory: string) => [...this.#names].filter(([path]) => dirname(path) === directory);
    return {
      bootId: `boot ${this.#boots}`,
      lockDirectory: async () => ({ created: [], [Symbol.asyncDispose]: async () => {} }),
      list: async (directory) =>
        within(directory).flatMap(([path, name]) => (name.current ? [path.slice(directory.length + 1)] : [])),
      open: async (path) => {
        const inode = find(path);
        return inode && this.#file(path, inode, process);
      },
      create: (path) => {
        this.#enter(process);
        const inode = find(path) ?? new Inode();
        bind(path, inode);
        const file = this.#file(path, inode, process);
        if (file.size > 0) file.truncate(0);
        return file;
      },
      link: (existing, path) => {
        this.#enter(process);
        bind(path, find(existing));
      },
      rename: (from, to) => {
        this.#enter(process);
        bind(to, find(from));
        bind(from, undefined);
      },
      remove: async (path) => {
        this.#enter(process);
        bind(path, undefined);
      },
      syncDirectory: (path) =>
        this.#sync(
          process,
          within(path).map(([, name]) => name),
          false,
        ),
    };
  }

  #file(name: string, inode: Inode, process: number): WritableFile {
    let open = true;
    const read: WritableFile["readSync"] = (position, length, target, offset) => {
      if (!open) throw new Error(`The engine read ${name} after closing it.`);
      inode.read(position, length, target, offset);
    };
    const write = (position: number, bytes: Uint8Array): void => {
      // A write that fails may have done its first sectors.
      const some = Math.max(0, this.#random.below(Math.ceil(bytes.length / SECTOR) + 1) * SECTOR - (position % SECTOR));
      this.#enter(process, () => inode.write(position, bytes.subarray(0, some), ++this.#time));
      inode.write(position, bytes, ++this.#time);
    };
    return {
      name,
      get size() {
        return inode.size.current;
      },
      links: () => [...this.#names.values()].filter((entry) => entry.current === inode).length,
      dataExtents: () =>
        [...inode.sectors]
          .filter(([, history]) => history.current)
          .map(([sector]) => ({ position: sector * SECTOR, length: SECTOR }))
          .sort((a, b) => a.position - b.position),
      tryRead: (position, length, target, offset) => {
        const cached = this.#random.below(4) > 0;
        if (cached) read(position, length, target, offset);
        else target.fill(0xdd, offset, offset + length);
        return cached;
      },
      read: async (position, length, target, offset) => read(position, length, target, offset),
      readSync: read,
      write: (position, length, source, offset) => write(position, source.subarray(offset, offset + length)),
      writeSmall: write,
      reserve: () => {},
      release: (position, length) => {
        this.#enter(process);
        inode.punch(position, position + length, ++this.#time);
      },
      truncate: (size) => {
        this.#enter(process);
        inode.punch(size, Number.POSITIVE_INFINITY, ++this.#time);
        inode.size.set(size, this.#time);
      },
      sync: () => this.#sync(process, inode.histories, true),
      [Symbol.asyncDispose]: async () => {
        open = false;
      },
    };
  }

  /** It covers only what was written before it began. */
  async #sync(process: number, histories: History<unknown>[], forgetful: boolean): Promise<void> {
    const began = this.#time;
    await new Promise<void>((resolve) => this.#syncs.push(resolve));
    this.#enter(process, (fault) => {
      if (!forgetful || fault === "stop") return;
      this.syncFailed = true;
      for (const history of histories) history.failSync(this.#random);
    });
    for (const history of histories) history.sync(began);
  }

  #enter(process: number, onFault?: (fault: Fault) => void): void {
    if (this.stopped || process !== this.process) throw ioError("go on", new Error("the process is dead"));
    if (!this.#planned || this.#planned.calls-- > 0) return;
    const { fault } = this.#planned;
    this.#planned = undefined;
    this.faults++;
    this.stopped = fault === "stop";
    onFault?.(fault);
    throw ioError("use the simulated disk", Object.assign(new Error(fault), { code: fault }));
  }
}
