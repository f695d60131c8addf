import { DATA_OFFSET } from "../serving/arena.ts";
import type { CheckedTarget } from "../serving/checked-target.ts";
import { Opcode, type Request } from "./protocol.ts";

/** A wrong guess costs one request of at most 1 MiB, which is little after this much. */
const RUN_BYTES_MIN = 4 << 20;
/** A shorter read takes less time than its reader needs to ask for the next. */
const READ_BYTES_MIN = 128 << 10;

/**
 * Puts a sequential reader's next piece in a thread's inbox while that reader is still waking up. A direct reader gets no
 * read-ahead from the kernel. The piece is good only for the very next request to the thread, which may overwrite it.
 */
export class ReadAhead {
  readonly #inbox: Request;
  #target: CheckedTarget | undefined;
  #runStart = 0;
  #next = 0;
  #length = 0;
  #state: "none" | "wanted" | "ready" = "none";

  constructor(inbox: Request) {
    this.#inbox = inbox;
  }

  /** Call it for every request that arrives. True means that it is a read whose data is in the inbox already. */
  arrived(target: CheckedTarget): boolean {
    const { opcode, position, length } = this.#inbox;
    if (opcode !== Opcode.read) {
      this.forget();
      return false;
    }
    const follows = target === this.#target && position === this.#next;
    const isReady = follows && this.#state === "ready" && length === this.#length;
    if (!follows) this.#runStart = position;
    this.#target = target;
    this.#next = position + length;
    this.#length = length;
    this.#state = length >= READ_BYTES_MIN && this.#next - this.#runStart >= RUN_BYTES_MIN ? "wanted" : "none";
    return isReady;
  }

  /** Call it when `target` has no request under way. Nothing but requests may change what it holds. */
  idle(target: CheckedTarget): void {
    if (this.#state !== "wanted" || target !== this.#target) return;
    this.#state = target.tryPeek(this.#next, this.#length, this.#inbox.bytes, DATA_OFFSET) ? "ready" : "none";
  }

  forget(): void {
    this.#target = undefined;
    this.#state = "none";
  }
}
