import { dirname, join } from "node:path";
import type { Attachment, AttachRequest, Bay, DeviceStatistics, FrontEnd } from "../devices.ts";
import { DeviceError } from "../errors.ts";
import { DEVICES_MAX } from "../limits.ts";
import { blockDevicePath } from "../ublk/device.ts";
import type { HeldStack } from "./catalog.ts";
import { Device, type DeviceContext, notFound } from "./device.ts";
import { refuseNesting } from "./nesting.ts";
import type { AttachmentRecord } from "./records.ts";
import { addToTotals, noTotals, type Totals } from "./totals.ts";
import type { Endpoint } from "./worker/front-ends.ts";
import type { DeviceWorker } from "./workers.ts";

const ATTACHMENTS_MAX = 65_536;

export interface FleetOptions extends DeviceContext {
  readonly workers: readonly DeviceWorker[];
  /** Any further workers only finish serving the devices of a daemon that had more. */
  readonly activeWorkers: number;
  /** Why ublk cannot be used, if it can't. */
  readonly ublkProblem: Error | undefined;
}

interface Entry {
  readonly device: Device;
  readonly detached: AbortController;
}

/** Every attachment and device of the daemon. */
export class Fleet {
  readonly #options: FleetOptions;
  readonly #entries = new Map<string, Entry>();
  readonly #attaching = new Map<string, Promise<Attachment>>();
  readonly #shared = new Map<string, Promise<Device>>();
  #lastSerial = 0;
  #closed = false;

  constructor(options: FleetOptions) {
    this.#options = options;
  }

  get idle(): boolean {
    return this.#entries.size + this.#attaching.size === 0;
  }

  /** Takes back a dead daemon's devices, whose records come oldest first. */
  async recover(records: readonly AttachmentRecord[]): Promise<void> {
    const devices: Device[] = [];
    const numberHolders = new Map(records.map(({ device }) => [device.ublkId, device.serial]));
    for (const [serial, attachments] of Map.groupBy(records, ({ device }) => device.serial)) {
      const stored = attachments[0].device;
      // The daemon died between deleting this ublk device and recording that, and a later one has its number.
      const record = numberHolders.get(stored.ublkId) === serial ? stored : { ...stored, ublkId: undefined };
      const worker = this.#options.workers[record.worker];
      const file = record.frontEnd === "fuse" ? record.path : undefined;
      const release = record.bay ? async () => {} : this.#occupy(worker, file, record.sharingKey);
      const device = new Device(this.#options, worker, record, release);
      for (const { id, label } of attachments) {
        device.attachments.set(id, label);
        this.#entries.set(id, { device, detached: new AbortController() });
      }
      if (record.sharingKey) this.#shared.set(record.sharingKey, Promise.resolve(device));
      this.#lastSerial = Math.max(this.#lastSerial, serial);
      devices.push(device);
    }
    // A rack that was served before its drives were back would read as zeros.
    await Promise.all(devices.filter(({ record }) => record.bay).map((drive) => drive.resume()));
    await Promise.all(devices.filter(({ record }) => !record.bay).map((device) => device.resume()));
  }

  device(id: string): Device {
    const entry = this.#entries.get(id);
    if (entry === undefined) throw notFound(id);
    return entry.device;
  }

  /** Is aborted when the attachment ends, or at once if there is none. */
  detachedSignal(id: string): AbortSignal {
    return this.#entries.get(id)?.detached.signal ?? AbortSignal.abort();
  }

  list(): Attachment[] {
    return Array.from(this.#entries, ([id, { device }]) => device.describe(id));
  }

  /** A second call with the same id gives the first's attachment. */
  attach(request: AttachRequest & { readonly id: string }): Promise<Attachment> {
    const { id } = request;
    if (this.#entries.has(id)) return Promise.resolve(this.device(id).describe(id));
    const attached = this.#attaching.get(id) ?? this.#attach(id, request).finally(() => this.#attaching.delete(id));
    this.#attaching.set(id, attached);
    return attached;
  }

  async detach(id: string, force = false): Promise<void> {
    const device = this.device(id);
    try {
      await device.detach(id, force);
    } finally {
      const entry = this.#entries.get(id);
      if (entry && !device.attachments.has(id)) {
        this.#entries.delete(id);
        entry.detached.abort();
      }
    }
  }

  /** Removes every device, in use or not. */
  async close(): Promise<void> {
    this.#closed = true;
    await Promise.allSettled(this.#attaching.values());
    const outcomes = await Promise.allSettled(Array.from(this.#entries.keys(), (id) => this.detach(id, true)));
    for (const outcome of outcomes) {
      if (outcome.status === "rejected") this.#options.log.error({ err: outcome.reason }, "cannot remove a device");
    }
  }

  async statistics(): Promise<DeviceStatistics[]> {
    const { workers } = this.#options;
    const counts = await Promise.all(workers.map((worker) => worker.host("statistics")));
    return [...this.#entries].flatMap(([id, { device }]) => {
      const found = counts[device.record.worker].get(device.record.serial);
      return found ? [{ id, ...found }] : [];
    });
  }

  async totals(): Promise<Totals> {
    const totals = noTotals();
    for (const part of await Promise.all(this.#options.workers.map((worker) => worker.host("totals")))) {
      for (const kind of Object.keys(part) as (keyof Totals)[]) addToTotals(totals, kind, part[kind]);
    }
    return totals;
  }

  async #attach(id: string, request: AttachRequest): Promise<Attachment> {
    if (this.#closed) throw new DeviceError("DEVICE_DAEMON_FAILED", "The block daemon is shutting down.");
    if (this.#entries.size + this.#attaching.size >= ATTACHMENTS_MAX) {
      throw new DeviceError("DEVICE_LIMIT", `A daemon has at most ${ATTACHMENTS_MAX} attachments. Detach one.`);
    }
    const files = request.lowers.flatMap((layer) => (layer.type === "file" ? [dirname(layer.path)] : []));
    refuseNesting([...new Set(request.upper ? [request.upper, ...files] : files)], (path) => this.#serves(path));
    // A shared device may lose its last attachment while this one waits its turn.
    for (;;) {
      const device = await (request.bay ? this.#createDrive(id, request, request.bay) : this.#obtain(id, request));
      if (!device.attachments.has(id) && !(await device.attach(id, request))) continue;
      this.#entries.set(id, { device, detached: new AbortController() });
      return device.describe(id);
    }
  }

  #serves(path: string): boolean {
    return this.#entries.values().some(({ device }) => device.record.path === path);
  }

  #chooseFrontEnd({ kind, frontEnd }: AttachRequest): FrontEnd {
    const { ublkProblem } = this.#options;
    if (frontEnd === "ublk" && ublkProblem) throw ublkProblem;
    return frontEnd ?? (kind !== "memory" && !ublkProblem ? "ublk" : "fuse");
  }

  /** Gives a new device with this attachment, or one that may be shared. */
  async #obtain(id: string, request: AttachRequest): Promise<Device> {
    const frontEnd = this.#chooseFrontEnd(request);
    const stack = await this.#options.catalog.hold(request.lowers);
    if (request.upper !== undefined || request.kind === "rack") return this.#create(id, request, frontEnd, stack);
    const sharingKey = [
      request.kind,
      frontEnd,
      request.patient === true,
      request.size ?? stack.size,
      stack.spec.key,
    ].join(" ");
    const existing = this.#shared.get(sharingKey);
    if (existing) {
      stack[Symbol.dispose]();
      return existing;
    }
    // It starts only once it is listed, because a failure unlists it.
    const created = Promise.resolve().then(() => this.#create(id, request, frontEnd, stack, sharingKey));
    this.#shared.set(sharingKey, created);
    return created;
  }

  async #create(
    id: string,
    { kind, lowers, upper, size, label, patient, waitsForSpace, trace = false }: AttachRequest,
    frontEnd: FrontEnd,
    stack: HeldStack,
    sharingKey?: string,
  ): Promise<Device> {
    const { workers, activeWorkers, mounts } = this.#options;
    const worker = workers.slice(0, activeWorkers).reduce((least, next) => (next.load < least.load ? next : least));
    const serial = ++this.#lastSerial;
    const file = join(mounts.directory, id);
    await using undo = new AsyncDisposableStack();
    undo.use(stack);
    const release = this.#occupy(worker, frontEnd === "fuse" ? file : undefined, sharingKey);
    undo.defer(release);
    if (workers.reduce((sum, { load }) => sum + load, 0) > DEVICES_MAX) {
      throw new DeviceError("DEVICE_LIMIT", `A daemon serves at most ${DEVICES_MAX} devices. Detach one.`);
    }
    const endpoint: Endpoint =
      frontEnd === "fuse" ? { frontEnd, fd: mounts.mount(file, { kind, upper }) } : { frontEnd };
    const spec = { serial, kind, upper, size, patient, waitsForSpace };
    const exposed = await worker.host("attach", spec, stack.spec, endpoint, trace);
    undo.defer(async () => void (await worker.host("detach", serial, true)));
    const path = exposed.ublkId === undefined ? file : blockDevicePath(exposed.ublkId);
    const place = { worker: workers.indexOf(worker), frontEnd, path };
    const record = { ...spec, ...place, ...exposed, sharingKey, lowers, marks: stack.marks };
    const device = new Device(this.#options, worker, record, release, stack);
    await device.attach(id, { label });
    undo.move();
    return device;
  }

  /** It takes nothing from the kernel, so it does not count as a device. */
  async #createDrive(id: string, request: AttachRequest, place: Bay): Promise<Device> {
    const { kind, lowers, upper, size, label, patient, waitsForSpace, trace = false } = request;
    const { worker, record: rack } = this.device(place.rack);
    if (rack.kind !== "rack") throw new DeviceError("DEVICE_BAD_REQUEST", `${rack.path} is not a rack.`);
    await using undo = new AsyncDisposableStack();
    const stack = undo.use(await this.#options.catalog.hold(lowers));
    const spec = { serial: ++this.#lastSerial, kind, upper, size, patient, waitsForSpace };
    const bay = { ...place, serial: rack.serial };
    const exposed = await worker.host("attach", spec, stack.spec, { frontEnd: "bay", ...bay }, trace);
    undo.defer(async () => void (await worker.host("detach", spec.serial, true)));
    const rackPlace = { worker: rack.worker, frontEnd: rack.frontEnd, path: rack.path };
    const record = { ...spec, ...rackPlace, ...exposed, bay, lowers, marks: stack.marks };
    const device = new Device(this.#options, worker, record, async () => {}, stack);
    await device.attach(id, { label });
    undo.move();
    return device;
  }

  /** Counts a device in, and gives the function that frees its place once its worker no longer serves it. */
  #occupy(worker: DeviceWorker, file: string | undefined, sharingKey: string | undefined): () => Promise<void> {
    worker.load++;
    return async () => {
      worker.load--;
      if (sharingKey) this.#shared.delete(sharingKey);
      if (file) await this.#options.mounts.unmount(file);
    };
  }
}
