import { addAbortListener } from "node:events";
import { posix } from "node:path";
import { RuntimeError, type RuntimeErrorCode } from "../errors.ts";
import { GuestError, type GuestErrorCode } from "../guest/errors.ts";
import { PATH_MAX } from "../guest/linux.ts";
import type { Host } from "../machine/host.ts";
import type { Machine } from "../machine/machine.ts";
import { VolumeBusy } from "./errors.ts";
import { VolumeFiles } from "./files.ts";
import type { Helpers, Visit } from "./helpers.ts";
import type { Ledger } from "./ledger.ts";

/** Any other refusal by the guest is the request's fault. */
const CODES: Partial<Record<GuestErrorCode, RuntimeErrorCode>> = {
  EAGAIN: "UNAVAILABLE",
  EBUSY: "CONFLICT",
  EEXIST: "CONFLICT",
  EIO: "UNAVAILABLE",
  EISDIR: "CONFLICT",
  ENOENT: "NOT_FOUND",
  ENOSPC: "STORAGE_FULL",
  ENOTDIR: "NOT_FOUND",
  ENOTEMPTY: "CONFLICT",
  EROFS: "CONFLICT",
  GUEST_CLOSED: "UNAVAILABLE",
  GUEST_PROTOCOL: "UNAVAILABLE",
};

/** What volumes need to know of sandboxes. */
export interface Occupants {
  machineOf(sandboxId: string): Machine | undefined;
  /** Resumes the sandbox if the node, and not its owner, paused it. */
  unshelve(sandboxId: string): Promise<void>;
}

export interface ContentRequest {
  readonly id: string;
  /** Above the volume's root there is nothing: `/../a` is `/a`. */
  readonly path: string;
  readonly writes: boolean;
  /** Says that nobody waits for the answer any more. */
  readonly signal?: AbortSignal;
}

/** Finds a guest for each request to a volume's content: the sandbox that writes the volume, or else a helper. */
export class VolumeContent {
  readonly #host: Host;
  readonly #ledger: Ledger;
  readonly #helpers: Helpers;
  readonly #occupants: Occupants;

  constructor(host: Host, ledger: Ledger, helpers: Helpers, occupants: Occupants) {
    this.#host = host;
    this.#ledger = ledger;
    this.#helpers = helpers;
    this.#occupants = occupants;
  }

  async use<T>(request: ContentRequest, work: (files: VolumeFiles, path: string) => Promise<T>): Promise<T> {
    const { id, path, writes, signal } = request;
    if (Buffer.byteLength(path) >= PATH_MAX || path.includes("\0")) {
      throw new RuntimeError("BAD_REQUEST", `A path has fewer than ${PATH_MAX} bytes, and no NUL.`);
    }
    if (writes && !this.writerOf(id)) await this.#wakeWriter(id);
    using visit = await this.#ledger.whenFree([id], (isLastTry) => this.#visit(id, writes, isLastTry));
    // A helper that a hostile file system has hung would otherwise keep its volume and its place for good.
    using _leaving = signal && addAbortListener(signal, () => visit[Symbol.dispose]());
    try {
      await using files = await VolumeFiles.open((await visit.machine.guest()).channel, visit.drive);
      return await work(files, posix.resolve("/", path));
    } catch (cause) {
      if (!(cause instanceof GuestError)) throw cause;
      const message = cause.message.replaceAll(/\/proc\/self\/fd\/\d+/g, "…");
      throw new RuntimeError(CODES[cause.code] ?? "BAD_REQUEST", message, { cause });
    }
  }

  /** The machine of the sandbox or helper that writes the volume now. */
  writerOf(id: string): Machine | undefined {
    const machineId = this.#host.store.checkouts.get(id)?.drive?.machineId;
    const machines = this.#ledger.tenancies.ofVolume(id).map(({ sandboxId }) => this.#occupants.machineOf(sandboxId));
    return [this.#helpers.writerOf(id), ...machines].find((machine) => machine && machine.id === machineId);
  }

  /** A write from outside would break the open files of a sandbox that its owner takes to be running. */
  async #wakeWriter(id: string): Promise<void> {
    const writer = (await this.#ledger.documents.byId(id)).document?.holders.find(({ readOnly }) => !readOnly);
    if (writer) await this.#occupants.unshelve(writer.sandboxId);
  }

  async #visit(id: string, writes: boolean, isLastTry: boolean): Promise<Visit> {
    const { blobs, checkouts } = this.#host.store;
    const place = checkouts.get(id)?.drive;
    // A write to a volume that was released from this server would be acknowledged and then lost.
    if (place && (!writes || (await this.#ledger.isOpenHere(id))))
      return this.#helpers.visit(id) ?? this.#visitSandbox(id, place.bay);
    using lease = blobs.lease();
    const volume = await (writes ? this.#ledger.take(id, lease) : this.#ledger.read(id, lease, isLastTry));
    const reader = writes ? undefined : this.#helpers.visit(id, volume.layers);
    return reader ?? (await this.#helpers.start(volume, writes));
  }

  #visitSandbox(id: string, bay: number): Visit {
    const machine = this.writerOf(id);
    const drive = machine?.content.drives?.find((candidate) => candidate.bay === bay);
    if (!machine || !drive) throw new VolumeBusy(id, "its writer is starting or ending");
    return { machine, drive, [Symbol.dispose]: () => {} };
  }
}
