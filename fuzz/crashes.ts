// The real engine on a simulated machine that is killed, loses power, fills up and fails, at any call.
import assert from "node:assert/strict";
import { mkdtempDisposable, readFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import * as fc from "fast-check";
import { type ByteSource, Disk, mergeLayers, OverlaybdError } from "../packages/overlaybd/src/index.ts";
import { snapshotSurvivedOn } from "../packages/overlaybd/src/upper/recovery.ts";
import {
  CHURN_ROUNDS,
  clamped,
  contentOf,
  type Operation,
  SECTOR,
  SECTORS_AT_FIRST,
  sectorContent,
  stampsOf,
  weightedOperations,
} from "./operations.ts";
import { Random } from "./random.ts";
import { type Fault, SimulatedMachine } from "./simulated-machine.ts";

const UPPER = "/upper";

type Event =
  | Operation
  | { readonly kind: "background flush" | "wait" }
  | { readonly kind: "plan"; readonly fault: Fault; readonly calls: number }
  | { readonly kind: "crash"; readonly powerLoss: boolean };

/** A value that a crash may show, until a flush that began after it was replaced has ended. */
interface Version {
  readonly value: number;
  replacedAt: number;
}

/** What one sector, or the disk's size, may be. */
class Expectation {
  #versions: Version[];
  /** More than one only after a request that failed part way. */
  #now: number[];

  constructor(value: number) {
    this.#versions = [{ value, replacedAt: Number.POSITIVE_INFINITY }];
    this.#now = [value];
  }

  attempt(value: number): void {
    this.#versions.push({ value, replacedAt: Number.POSITIVE_INFINITY });
    this.#now.push(value);
  }

  acknowledge(value: number, time: number): void {
    for (const version of this.#versions.slice(0, -1)) version.replacedAt = Math.min(version.replacedAt, time);
    this.#now = [value];
  }

  flushed(began: number): void {
    this.#versions = this.#versions.filter(({ replacedAt }) => replacedAt > began);
  }

  /** Checks what was read. `lossy` allows any value that no flush has ruled out. */
  observe(matches: (value: number) => boolean, lossy: boolean, time: number, what: string): void {
    const allowed = lossy ? this.#versions.map(({ value }) => value) : this.#now;
    const value = allowed.find(matches);
    assert(value !== undefined, `${what} is none of ${allowed.join(", ")}`);
    this.#now = [value];
    if (lossy) {
      // Until a flush settles it, a second power loss may bring back another of the values.
      this.#versions.push({ value, replacedAt: Number.POSITIVE_INFINITY });
      this.acknowledge(value, time);
    }
  }
}

class Trial {
  readonly #random: Random;
  readonly #machine: SimulatedMachine;
  readonly #scratch: string;
  readonly #sectors = Array.from({ length: SECTORS_AT_FIRST }, () => new Expectation(0));
  readonly #size = new Expectation(SECTORS_AT_FIRST);
  /** The caller's durable record. A snapshot is noted before it is asked for. */
  #lowers: { path: string; confirmed: boolean; survived?: boolean }[] = [];
  #disk!: Disk;
  #time = 0;
  /** After a failed sync the engine refuses writes, and reopening is as lossy as a power loss. */
  #syncFailed = false;

  constructor(seed: number, scratch: string) {
    this.#random = new Random(seed);
    this.#machine = new SimulatedMachine(this.#random);
    this.#scratch = scratch;
  }

  async run(events: readonly Event[]): Promise<void> {
    await this.#recover(false);
    for (const event of events) {
      this.#time++;
      await this.#tolerating(() => this.#apply(event));
      if (this.#machine.stopped || this.#syncFailed) await this.#crash(this.#random.below(2) === 0);
    }
    await this.#check(false);
    await this.#crash(true);
  }

  /** A request may fail only with a coded error, and only once a fault has struck. */
  async #tolerating(work: () => Promise<void>): Promise<boolean> {
    const { process } = this.#machine;
    try {
      await work();
      return true;
    } catch (error) {
      const cause = error instanceof SuppressedError ? error.error : error;
      const expected = cause instanceof OverlaybdError && ["OVERLAYBD_IO", "OVERLAYBD_NO_SPACE"].includes(cause.code);
      if (process !== this.#machine.process) return false;
      if (!expected || this.#machine.faults === 0) throw error;
      if (cause.message.includes("may be lost")) this.#syncFailed = true;
      return false;
    }
  }

  async #apply(event: Event): Promise<void> {
    const size = this.#disk.size / SECTOR;
    switch (event.kind) {
      case "write": {
        const { start, sectors } = clamped(event, size);
        const stamps = stampsOf(this.#time, sectors, event.zeros);
        return this.#change(start, stamps, () =>
          this.#disk.write(start * SECTOR, sectors * SECTOR, contentOf(stamps, start)),
        );
      }
      case "discard": {
        const { start, sectors } = clamped(event, size);
        return this.#change(start, stampsOf(0, sectors, 0), () => this.#disk.discard(start * SECTOR, sectors * SECTOR));
      }
      case "churn": {
        const start = event.start % size;
        const contents = [sectorContent(0, start), sectorContent(this.#time, start)];
        this.#sectors[start].attempt(0);
        return this.#change(start, [this.#time], () => {
          for (let i = 0; i < 2 * CHURN_ROUNDS; i++) this.#disk.write(start * SECTOR, SECTOR, contents[i % 2]);
        });
      }
      case "grow":
        while (this.#sectors.length < size + event.sectors) this.#sectors.push(new Expectation(0));
        this.#size.attempt(size + event.sectors);
        this.#disk.grow((size + event.sectors) * SECTOR);
        return this.#size.acknowledge(size + event.sectors, this.#time);
      case "read":
        return this.#check(false);
      case "flush":
        return this.#machine.complete(this.#flush());
      case "background flush":
        return void this.#tolerating(() => this.#flush());
      case "wait":
        return this.#machine.step();
      case "snapshot":
        return this.#snapshot();
      case "merge":
        return this.#merge(event);
      case "reopen":
        if (event.flush) await this.#machine.complete(this.#flush());
        await this.#machine.complete(this.#disk.close({ flush: false }));
        return this.#crash(false);
      case "plan":
        return this.#machine.plan(event.fault, event.calls);
      case "crash":
        return this.#crash(event.powerLoss);
    }
  }

  #change(start: number, stamps: readonly number[], work: () => void): void {
    for (const [i, stamp] of stamps.entries()) this.#sectors[start + i].attempt(stamp);
    work();
    for (const [i, stamp] of stamps.entries()) this.#sectors[start + i].acknowledge(stamp, this.#time);
  }

  async #flush(): Promise<void> {
    const began = this.#time;
    const lowers = [...this.#lowers];
    await this.#disk.flush();
    for (const expectation of [this.#size, ...this.#sectors]) expectation.flushed(began);
    for (const lower of lowers) lower.confirmed = true;
  }

  async #snapshot(): Promise<void> {
    const path = `/layers/${this.#time}`;
    this.#lowers.push({ path, confirmed: false });
    try {
      await this.#machine.complete(this.#disk.snapshot(path));
    } finally {
      if (!this.#machine.stopped && this.#disk.lowers.at(-1)?.name !== path) this.#lowers.pop();
    }
  }

  async #merge(event: Extract<Operation, { kind: "merge" }>): Promise<void> {
    if (this.#lowers.length === 0) return;
    const start = event.start % this.#lowers.length;
    const count = 1 + (event.count % (this.#lowers.length - start));
    const real = join(this.#scratch, "merged");
    const path = `/merged/${this.#time}`;
    await mergeLayers(this.#disk.lowers.slice(start, start + count), real, event.output);
    this.#machine.install(path, await readFile(real));
    this.#lowers.splice(start, count, { path, confirmed: true });
    await this.#machine.complete(this.#disk.replaceLowers(start, count, await this.#open(path)));
  }

  async #open(path: string): Promise<ByteSource> {
    return (await this.#machine.files.open(path)) ?? assert.fail(`${path} is gone`);
  }

  async #crash(powerLoss: boolean): Promise<void> {
    const lossy = powerLoss || this.#syncFailed || this.#machine.syncFailed;
    this.#machine.restart(powerLoss);
    this.#syncFailed = false;
    await this.#recover(lossy);
  }

  /** Faults strike during recovery too. */
  async #recover(lossy: boolean): Promise<void> {
    const opened = await this.#tolerating(async () => {
      const { files } = this.#machine;
      const kept = [];
      for (const lower of this.#lowers) {
        // An answer holds through a power loss. Only a failed sync is a reason to ask again.
        if (!lower.confirmed && (!lower.survived || this.#machine.syncFailed))
          lower.survived = await this.#machine.complete(snapshotSurvivedOn(files, UPPER, lower.path));
        if (lower.confirmed || lower.survived) kept.push(lower);
      }
      this.#lowers = kept;
      const lowers = await Promise.all(kept.map(({ path }) => this.#open(path)));
      const size = kept.length === 0 ? SECTORS_AT_FIRST * SECTOR : undefined;
      this.#disk = await this.#machine.complete(Disk.open({ lowers, upper: UPPER, size, fileSystem: files }));
    });
    if (opened) return this.#check(lossy);
    const powerLoss = this.#random.below(2) === 0;
    const { syncFailed } = this.#machine;
    this.#machine.restart(powerLoss);
    await this.#recover(lossy || powerLoss || syncFailed);
  }

  async #check(lossy: boolean): Promise<void> {
    const disk = this.#disk;
    const content = Buffer.alloc(this.#sectors.length * SECTOR);
    await disk.read(0, disk.size, content);
    this.#size.observe(
      (sectors) => sectors * SECTOR === disk.size,
      lossy,
      this.#time,
      `the size, ${disk.size / SECTOR},`,
    );
    for (const [sector, expectation] of this.#sectors.entries()) {
      const actual = content.subarray(sector * SECTOR, (sector + 1) * SECTOR);
      const what = `at event ${this.#time}, sector ${sector} (${JSON.stringify(actual.toString("latin1", 0, 12))})`;
      expectation.observe((stamp) => actual.equals(sectorContent(stamp, sector)), lossy, this.#time, what);
    }
  }
}

const event = fc.oneof(
  ...weightedOperations,
  { weight: 20, arbitrary: fc.constant<Event>({ kind: "background flush" }) },
  { weight: 60, arbitrary: fc.constant<Event>({ kind: "wait" }) },
  { weight: 20, arbitrary: fc.record({ kind: fc.constant("crash"), powerLoss: fc.boolean() }) },
  {
    weight: 30,
    arbitrary: fc.record({
      kind: fc.constant("plan"),
      fault: fc.constantFrom("stop", "stop", "ENOSPC", "EIO"),
      calls: fc.nat(24),
    }),
  },
);

export const crashProperty = fc.asyncProperty(
  fc.noShrink(fc.nat()),
  fc.array<Event>(event, { maxLength: 80, size: "max" }),
  async (seed, events) => {
    await using scratch = await mkdtempDisposable(join(tmpdir(), "varve-fuzz-"));
    await new Trial(seed, scratch.path).run(events);
  },
);
