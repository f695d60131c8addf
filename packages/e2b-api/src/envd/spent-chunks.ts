const NOTED_MAX = 16;

/**
 * Frees a body's chunks as soon as they have been used. Left to the garbage collector, every 15 MiB of them cost a
 * collection of the whole heap, which was more work than all the rest of an upload.
 */
export class SpentChunks {
  /** Oldest first. */
  readonly #noted: ArrayBuffer[] = [];

  /** Passes on chunks that nobody else holds. */
  async *note(body: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
    for await (const chunk of body) {
      const isWhole = chunk.buffer instanceof ArrayBuffer && chunk.length === chunk.buffer.byteLength;
      if (isWhole && this.#noted.push(chunk.buffer) > NOTED_MAX) this.#noted.shift();
      yield chunk;
    }
  }

  /** Passes on pieces of the body in their order. Once a piece is reached, the chunks before its own are spent. */
  async *freeBehind(pieces: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
    for await (const piece of pieces) {
      const spent = this.#noted.splice(0, this.#noted.indexOf(piece.buffer as ArrayBuffer));
      for (const chunk of spent) chunk.transfer(0);
      yield piece;
    }
  }
}
