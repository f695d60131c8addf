import { setImmediate } from "node:timers/promises";
import { Busboy, type BusboyInstance } from "@fastify/busboy";
import { SandboxHttpError } from "./errors.ts";

const PARTS_MAX = 100_000;

export interface Part {
  readonly filename: string | undefined;
  /** Read it to its end before the next part. It throws unless the part's closing boundary came. */
  readonly content: AsyncIterable<Buffer>;
}

interface Arriving {
  readonly filename: string | undefined;
  readonly chunks: Buffer[];
  ended: boolean;
}

const malformed = (reason: string): SandboxHttpError =>
  new SandboxHttpError(400, `The multipart body is malformed: ${reason}.`);

function createParser(contentType: string): BusboyInstance {
  try {
    const options = { preservePath: true, isPartAFile: () => true, limits: { parts: PARTS_MAX } };
    return new Busboy({ headers: { "content-type": contentType }, ...options });
  } catch {
    throw malformed("its Content-Type has no boundary");
  }
}

/** Yields the parts named `file`. The parser is fed only when the consumer waits, so many small parts do not pile up. */
export async function* filePartsOf(contentType: string, body: AsyncIterator<Buffer>): AsyncGenerator<Part> {
  const parser = createParser(contentType);
  const parts: Arriving[] = [];
  let failure: SandboxHttpError | undefined;
  let isAtEnd = false;
  let isComplete = false;
  const fail = (error: Error): void => {
    failure ??= malformed(error.message.toLowerCase());
  };
  parser.on("error", fail).on("partsLimit", () => fail(new Error(`it has more than ${PARTS_MAX} parts`)));
  parser.on("finish", () => {
    isComplete = true;
  });
  parser.on("file", (field, stream, filename) => {
    stream.on("error", fail).resume();
    if (field !== "file") return;
    // Browsers and the SDKs write a quote so.
    const part: Arriving = { filename: filename?.replaceAll("%22", '"'), chunks: [], ended: false };
    parts.push(part);
    stream.on("data", (chunk: Buffer) => part.chunks.push(chunk));
    stream.on("end", () => {
      part.ended = !failure;
    });
  });

  const feed = async (): Promise<void> => {
    if (failure || isAtEnd) throw failure ?? malformed("it has no closing boundary");
    const { done = false, value } = await body.next();
    isAtEnd = done;
    if (done) parser.end();
    else parser.write(value);
    // By now the parser has passed on all that it can.
    await setImmediate();
  };
  async function* contentOf(part: Arriving): AsyncGenerator<Buffer> {
    while (part.chunks.length > 0 || !part.ended) {
      if (part.chunks.length > 0) yield* part.chunks.splice(0);
      else await feed();
    }
  }
  while (parts.length > 0 || !isComplete || failure) {
    const part = parts.shift();
    if (part) yield { filename: part.filename, content: contentOf(part) };
    else await feed();
  }
}
