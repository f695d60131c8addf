import type { Bytes } from "./content.ts";

const FRAME_MAGIC = 0xfd2fb528;
const SKIPPABLE_MAGIC = 0x184d2a50;

/** Asks for the next `read` bytes as a number, or to pass `skip` bytes, or says that a frame is over. */
type Step = { read: number } | { skip: number } | "end";

/** The framing of RFC 8878. */
function* steps(): Generator<Step, void, number> {
  for (;;) {
    const magic = yield { read: 4 };
    if (magic >>> 4 === SKIPPABLE_MAGIC >>> 4) {
      yield { skip: yield { read: 4 } };
    } else if (magic === FRAME_MAGIC) {
      const flags = yield { read: 1 };
      const single = (flags >>> 5) & 1;
      yield { skip: 1 - single + [0, 1, 2, 4][flags & 3] + [single, 2, 4, 8][flags >>> 6] };
      for (let block = 0; !(block & 1); ) {
        block = yield { read: 3 };
        yield { skip: ((block >>> 1) & 3) === 1 ? 1 : block >>> 3 };
      }
      yield { skip: flags & 4 };
    } else {
      throw invalid("there are bytes that belong to no frame");
    }
    yield "end";
  }
}

/**
 * Passes a zstd stream on, cut wherever a frame ends. Node's decoder drops what follows a frame in the same write, and
 * layers made for lazy pulling have a frame for each file. It also takes a cut stream for a whole one.
 */
export async function* cutAtFrames(bytes: Bytes): AsyncGenerator<Uint8Array> {
  const parser = steps();
  let step = parser.next(0).value as Step;
  let taken = 0;
  let value = 0;
  let inFrame = false;
  for await (const piece of bytes) {
    let start = 0;
    for (let at = 0; ; ) {
      if (step === "end") {
        yield piece.subarray(start, at);
        start = at;
        inFrame = false;
      } else {
        const wanted = "read" in step ? step.read : step.skip;
        const count = Math.min(wanted - taken, piece.length - at);
        if ("read" in step) for (let i = 0; i < count; i++) value += piece[at + i] * 256 ** (taken + i);
        at += count;
        taken += count;
        inFrame ||= count > 0;
        if (taken < wanted) break;
      }
      step = parser.next(value).value as Step;
      taken = 0;
      value = 0;
    }
    if (start < piece.length) yield piece.subarray(start);
  }
  if (inFrame) throw invalid("it ends inside a frame");
}

function invalid(message: string): Error {
  return Object.assign(new Error(message), { code: "ZSTD_error_framing" });
}
