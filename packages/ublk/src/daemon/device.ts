import { addAbortListener } from "node:events";
import { lstatSync, rmSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { Serial } from "@varve/native/portable";
import { type LayerLocation, layerIdentity } from "@varve/oci-lazy";
import { snapshotSurvived } from "@varve/overlaybd";
import type { Logger } from "pino";
import type { Attachment, AttachRequest, LayerReplacement, Snapshot } from "../devices.ts";
import { DeviceError, failureOf } from "../errors.ts";
import { blockDevicePath } from "../ublk/device.ts";
import type { Catalog, HeldStack } from "./catalog.ts";
import type { Mounts } from "./mounts.ts";
import type { DeviceRecord, Records } from "./records.ts";
import type { Endpoint } from "./worker/front-ends.ts";
import type { Shape } from "./worker/hosted-device.ts";
import type { DeviceWorker } from "./workers.ts";

const REOPEN_INTERVAL_MS = 2000;

export interface DeviceContext {
  readonly catalog: Catalog;
  readonly mounts: Mounts;
  readonly records: Records;
  readonly log: Logger;
}

/** One device as the main thread sees it: its attachments, its record, and the changes to both, one at a time. */
export class Device {
  /** Labels by attachment. */
  readonly attachments = new Map<string, string | undefined>();
  readonly worker: DeviceWorker;
  readonly #context: DeviceContext;
  readonly #release: () => Promise<void>;
  #record: DeviceRecord;
  /** Held so that the next attach of the same layers shares their index. */
  #stack: HeldStack | undefined;
  readonly #changes = new Serial();
  #deferral: Disposable | undefined;
  #removed = false;

  constructor(
    context: DeviceContext,
    worker: DeviceWorker,
    record: DeviceRecord,
    release: () => Promise<void>,
    stack?: HeldStack,
  ) {
    this.#release = release;
    this.#context = context;
    this.worker = worker;
    this.#record = record;
    this.#stack = stack;
  }

  get record(): DeviceRecord {
    return this.#record;
  }

  describe(id: string): Attachment {
    const { path, kind, frontEnd, size, upper, lowers } = this.#record;
    const bay = this.#record.bay && { rack: this.#record.bay.rack, number: this.#record.bay.number };
    return { id, path, kind, bay, frontEnd, size, label: this.attachments.get(id), upper, lowers };
  }

  /** Gives false if the device was removed meanwhile. */
  attach(id: string, { label, trace }: Pick<AttachRequest, "label" | "trace">): Promise<boolean> {
    return this.#changes.run(async () => {
      if (this.#removed) return false;
      if (trace) await this.worker.device(this.#record.serial, "startTrace");
      using undo = new DisposableStack();
      undo.defer(() => this.#context.records.remove(id));
      this.#context.records.save({ id, label, device: this.#record });
      this.attachments.set(id, label);
      undo.move();
      return true;
    });
  }

  /** The last attachment takes the device with it. */
  detach(id: string, force: boolean): Promise<void> {
    return this.#change(id, async () => {
      const last = this.attachments.size === 1;
      const user = last ? await this.worker.host("detach", this.#record.serial, force) : undefined;
      if (user)
        throw new DeviceError("DEVICE_BUSY", `Cannot detach ${this.#record.path}: ${user}. End that use first.`);
      this.attachments.delete(id);
      this.#context.records.remove(id);
      if (!last) return;
      this.#removed = true;
      this.#deferral?.[Symbol.dispose]();
      this.#stack?.[Symbol.dispose]();
      await this.#release();
    });
  }

  /** A deferral ends when the client that asked is `gone`, or a guest's flushes could be ignored for ever. */
  deferFlushes(on: boolean, gone: AbortSignal): Promise<void> {
    this.#deferral?.[Symbol.dispose]();
    if (on && !this.#removed) {
      this.#deferral = addAbortListener(gone, () => this.deferFlushes(false, gone).catch(() => {}));
    }
    return this.worker.device(this.#record.serial, "deferFlushes", on);
  }

  snapshot(id: string, path: string, operation: string): Promise<Snapshot> {
    return this.#change(id, async () => {
      this.#requireWritable("snapshot");
      await this.#resolveSnapshot();
      if (this.#record.snapshot?.operation !== operation) {
        if (lstatSync(path, { throwIfNoEntry: false })) {
          throw new DeviceError("DEVICE_BAD_REQUEST", `${path} exists. Give the snapshot a new path.`);
        }
        const before = this.#record;
        this.#save({ ...before, snapshot: { operation, path } });
        try {
          const mark = await this.worker.device(before.serial, "snapshot", path);
          this.#settle(sealed(this.#record, mark));
        } catch (error) {
          this.#settle(before);
          throw error;
        }
      }
      return { empty: this.#record.snapshot?.empty === true, lowers: this.#record.lowers };
    });
  }

  grow(id: string, size: number): Promise<Attachment> {
    return this.#change(id, async () => {
      this.#requireWritable("grow");
      const before = this.#record;
      if (size < before.size) {
        throw new DeviceError(
          "DEVICE_BAD_REQUEST",
          `${before.path} has ${before.size} bytes, and cannot shrink to ${size}.`,
        );
      }
      // First, because an upper that has grown cannot be opened at its old size.
      this.#save({ ...before, size });
      try {
        await this.worker.device(before.serial, "grow", size);
      } finally {
        this.#reshape(await this.worker.device(before.serial, "shape"));
      }
      return this.describe(id);
    });
  }

  replaceLowers(id: string, { run, merged }: LayerReplacement): Promise<void> {
    return this.#change(id, async () => {
      this.#requireWritable("change the lowers of");
      const before = this.#record;
      const start = findRun(before.lowers, run);
      // A call that was cut off, or that could not be recorded, has been repeated.
      if (start === -1 && findRun(before.lowers, [merged]) !== -1) return this.#save(before);
      if (start === -1) throw new DeviceError("DEVICE_BAD_REQUEST", `These are not adjacent lowers of ${before.path}.`);
      using layer = await this.#context.catalog.hold([merged]);
      await this.worker.device(before.serial, "replaceLowers", start, run.length, layer.spec);
      this.#stack?.[Symbol.dispose]();
      this.#stack = undefined;
      const lowers = before.lowers.toSpliced(start, run.length, merged);
      this.#record = { ...before, lowers, marks: before.marks.toSpliced(start, run.length, ...layer.marks) };
      // If this fails, so does the call, and the caller keeps the run that the record still names.
      this.#save(this.#record);
    });
  }

  /** Serves a dead daemon's device again. Its layers open in the background, so that slow ones delay no other device. */
  resume(): Promise<void> {
    const expose = (): Promise<void> =>
      this.#changes.run(async () => {
        if (!this.#removed) this.#reshape(await this.worker.host("resume", this.#record, this.#endpoint()));
      });
    const firstAttempt = Promise.withResolvers<void>();
    this.#persist("cannot recover a device", () => expose().finally(firstAttempt.resolve));
    this.#persist("cannot reopen a device's layers", () => this.#reopen());
    return firstAttempt.promise;
  }

  async #persist(problem: string, work: () => Promise<void>): Promise<void> {
    for (let attempt = 0; !this.#removed; attempt++) {
      try {
        return await work();
      } catch (error) {
        if (attempt === 0)
          this.#context.log.error({ err: error, path: this.#record.path }, `${problem}, and will keep trying`);
        await setTimeout(REOPEN_INTERVAL_MS);
      }
    }
  }

  #endpoint(): Endpoint {
    const { frontEnd, ublkId, path, bay } = this.#record;
    if (bay) return { frontEnd: "bay", ...bay };
    if (frontEnd === "ublk") return { frontEnd, ublkId };
    const { mounts } = this.#context;
    return { frontEnd, fd: mounts.find(path) ?? mounts.mount(path, this.#record) };
  }

  async #resolveSnapshot(): Promise<void> {
    const { upper, snapshot } = this.#record;
    if (upper === undefined || snapshot === undefined || snapshot.empty !== undefined) return;
    if (await snapshotSurvived(upper, snapshot.path)) this.#settle(sealed(this.#record, null));
    else {
      rmSync(snapshot.path, { force: true });
      this.#settle({ ...this.#record, snapshot: undefined });
    }
  }

  /** It takes no turn while it waits for layers, so that a detach need not. Every other change waits for the disk. */
  async #reopen(): Promise<void> {
    const { serial } = this.#record;
    try {
      await this.#changes.run(() => this.#resolveSnapshot());
      using undo = new DisposableStack();
      const stack = undo.use(await this.#context.catalog.hold(this.#record.lowers));
      checkMarks(this.#record, stack);
      await this.worker.device(serial, "open", stack.spec);
      if (this.#removed) return;
      this.#stack = stack;
      undo.move();
    } catch (error) {
      await this.worker.device(serial, "failToOpen", failureOf(error)).catch(() => {});
      throw error;
    }
  }

  #reshape({ size, ublkId }: Shape): void {
    const record = this.#record;
    if (size === record.size && ublkId === record.ublkId) return;
    this.#settle({ ...record, size, ublkId, path: ublkId === undefined ? record.path : blockDevicePath(ublkId) });
  }

  #requireWritable(action: string): void {
    if (this.#record.upper !== undefined) return;
    throw new DeviceError("DEVICE_READ_ONLY", `Cannot ${action} ${this.#record.path}: it has no upper layer.`);
  }

  #save(device: DeviceRecord): void {
    for (const [id, label] of this.attachments) this.#context.records.save({ id, label, device });
    this.#record = device;
  }

  /** Records an outcome. The intent is on disk already and lets the next daemon find that out, so a failure is no harm. */
  #settle(device: DeviceRecord): void {
    this.#record = device;
    try {
      this.#save(device);
    } catch (error) {
      this.#context.log.warn({ err: error, path: device.path }, "cannot update a device's record");
    }
  }

  #change<T>(id: string, work: () => Promise<T>): Promise<T> {
    return this.#changes.run(() => (this.attachments.has(id) ? work() : Promise.reject(notFound(id))));
  }
}

export function notFound(id: string): DeviceError {
  return new DeviceError("DEVICE_NOT_FOUND", `No device is attached as ${JSON.stringify(id)}.`);
}

/** The record once its pending snapshot has ended: with no layer if `mark` is undefined, and an unknown one if null. */
function sealed(record: DeviceRecord, mark: string | null | undefined): DeviceRecord {
  const { snapshot, lowers, marks } = record;
  if (snapshot === undefined) return record;
  if (mark === undefined) return { ...record, snapshot: { ...snapshot, empty: true } };
  const layer: LayerLocation = { type: "file", path: snapshot.path };
  return {
    ...record,
    lowers: [...lowers, layer],
    marks: [...marks, mark],
    snapshot: { ...snapshot, empty: false },
  };
}

function checkMarks({ lowers, marks }: DeviceRecord, stack: HeldStack): void {
  const replaced = lowers.find((_, index) => (marks[index] ?? stack.marks[index]) !== stack.marks[index]);
  if (replaced === undefined) return;
  throw new DeviceError(
    "DEVICE_NOT_FOUND",
    `${layerIdentity(replaced)} is not the layer that was attached. Put that back.`,
  );
}

function findRun(lowers: readonly LayerLocation[], run: readonly LayerLocation[]): number {
  const present = lowers.map(layerIdentity);
  const wanted = run.map(layerIdentity);
  return present.findIndex((_, start) => wanted.every((identity, index) => present[start + index] === identity));
}
