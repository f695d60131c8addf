import { constants } from "node:os";
import type { DeviceKind } from "../devices.ts";
import type { CheckedTarget } from "../serving/checked-target.ts";
import type { Journal } from "./journal.ts";
import {
  attributesReply,
  countReply,
  initReply,
  noCapabilities,
  Opcode,
  OpenFlag,
  openReply,
  type Request,
  SETATTR_SIZE,
  statfsReply,
} from "./protocol.ts";

const { ENFILE, ENODATA, ENOSYS, EPERM, ERANGE } = constants.errno;

/** An entry among the opens, so that the next daemon knows too. No file has this handle. */
const CACHE_SUSPECT = -1;

/** A reply's body, or a status alone. */
export type Answer = Uint8Array | number;

/** Answers the requests that are about the file rather than its content. Each can be answered twice without harm. */
export class FuseFile {
  readonly #kind: DeviceKind;
  readonly #target: CheckedTarget;
  readonly #journal: Journal;
  readonly #serial: number;
  readonly #opens: Map<number, number>;

  constructor(kind: DeviceKind, target: CheckedTarget, journal: Journal, serial: number, opens: Map<number, number>) {
    this.#kind = kind;
    this.#target = target;
    this.#journal = journal;
    this.#serial = serial;
    this.#opens = opens;
  }

  /** Open descriptors and mappings, through any mount. */
  get inUse(): boolean {
    return this.#opens.size > (this.#opens.has(CACHE_SUSPECT) ? 1 : 0);
  }

  /** Says that the page cache may differ from the target. The next open then empties it. */
  distrustCache(): void {
    this.#note(CACHE_SUSPECT);
  }

  forgetOpens(): void {
    for (const handle of this.#opens.keys()) this.#release(handle);
  }

  answer(request: Request): Answer {
    switch (request.opcode) {
      case Opcode.init:
        return initReply(request.readAheadBytes);
      case Opcode.getattr:
        return this.#attributes();
      case Opcode.setattr:
        // A disk ignores truncation as a block device does, so that `dd of=` works.
        return this.#kind === "memory" && request.argument & SETATTR_SIZE ? EPERM : this.#attributes();
      case Opcode.statfs:
        return statfsReply();
      case Opcode.open:
        return this.#open(request.unique);
      case Opcode.release:
        return this.#release(request.handle);
      case Opcode.getxattr:
        return this.#extendedAttribute(request);
      case Opcode.removexattr:
        return EPERM;
      default:
        return ENOSYS;
    }
  }

  #attributes(): Answer {
    return attributesReply(this.#target.size, this.#target.readOnly ? 0o400 : 0o600);
  }

  /** Gives false if the journal has no room. */
  #note(handle: number): boolean {
    const entry = this.#opens.get(handle) ?? this.#journal.addOpen(this.#serial, handle);
    if (entry !== undefined) this.#opens.set(handle, entry);
    return entry !== undefined;
  }

  #open(handle: number): Answer {
    if (!this.#note(handle)) return ENFILE;
    const diskFlags = OpenFlag.directIo | OpenFlag.parallelDirectWrites;
    const memoryFlags = this.#opens.has(CACHE_SUSPECT) ? 0 : OpenFlag.keepCache;
    this.#release(CACHE_SUSPECT);
    return openReply(handle, OpenFlag.noFlush | (this.#kind === "memory" ? memoryFlags : diskFlags));
  }

  #release(handle: number): Answer {
    const entry = this.#opens.get(handle);
    if (entry !== undefined) this.#journal.removeOpen(entry);
    this.#opens.delete(handle);
    return 0;
  }

  /**
   * QEMU must be let open a memory file for writing, and the kernel puts a write into the shared page cache before it
   * asks the server. But before any write or hole punch it removes the file's capabilities, and gives up if it can't. So
   * a memory file has an empty set that can't be removed.
   */
  #extendedAttribute(request: Request): Answer {
    if (this.#kind !== "memory") return ENOSYS;
    if (request.attributeName !== "security.capability") return ENODATA;
    const value = noCapabilities();
    if (request.argument === 0) return countReply(value.length);
    return request.argument < value.length ? ERANGE : value;
  }
}
