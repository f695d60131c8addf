// The lab tries the real agent. This one is a model, whose connections lose more, and more often, than a snapshot does.
import { once } from "node:events";
import type { Socket } from "node:net";
import { Duplex } from "node:stream";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { VsockStream } from "../../src/vmm/vsock-stream.ts";

const REQUEST_BYTES = "CONNECT 1\n".length + 16;

function answer(count: bigint): Buffer {
  return Buffer.concat([Buffer.from("OK 1073741824\n"), new Uint8Array(BigUint64Array.of(count).buffer)]);
}

/** Echoes its stream. A connection is cut after it has been written the next of `cuts` bytes, and loses its last write. */
function echoingAgent(cuts: number[]): () => Promise<Socket> {
  const stream: Buffer[] = [];
  return async () => {
    let left = cuts.shift() ?? Number.POSITIVE_INFINITY;
    let greeted = false;
    const socket: Duplex = new Duplex({
      read() {},
      write(bytes: Buffer, _encoding, done) {
        const kept = Buffer.from(bytes.subarray(0, left));
        left -= bytes.length;
        if (greeted) stream.push(kept);
        if (left < 0) socket.destroy();
        else if (greeted) socket.push(kept);
        else {
          const all = Buffer.concat(stream);
          for (const byte of answer(BigInt(all.length))) socket.push(Buffer.of(byte));
          socket.push(all.subarray(Number(bytes.readBigUInt64LE(REQUEST_BYTES - 8))));
        }
        greeted = true;
        done();
      },
    });
    return socket as Socket;
  };
}

test("every byte arrives once and in order, wherever connections are cut", async () => {
  const sizes = fc.array(fc.oneof(fc.integer({ min: 1, max: 99 }), fc.integer({ min: 1, max: 900_000 })), {
    minLength: 1,
  });
  const cuts = fc.array(fc.oneof(fc.nat(99), fc.nat(700_000)));
  const property = fc.asyncProperty(sizes, cuts, async (sizes, cuts) => {
    const pieces = sizes.map((size, index) => Buffer.alloc(size, `piece ${index} of ${size};`));
    const sent = Buffer.concat(pieces);
    const stream = new VsockStream(echoingAgent([...cuts]));
    for (const piece of pieces) stream.write(piece);
    const received: Buffer[] = [];
    let bytes = 0;
    for await (const chunk of stream) {
      received.push(chunk);
      bytes += chunk.length;
      if (bytes >= sent.length) break;
    }
    expect(Buffer.concat(received).equals(sent)).toBe(true);
  });
  await fc.assert(property, { seed: 7, numRuns: 20 });
});

test.each([
  ["a count of more than was sent", answer(1n)],
  ["a refusal", answer(2n ** 64n - 1n)],
  ["an answer without an end", Buffer.alloc(100)],
])("%s ends the stream", async (_name, bytes) => {
  const socket = new Duplex({ read() {}, write: () => void socket.push(bytes) });
  const [error] = await once(new VsockStream(async () => socket as Socket), "error");
  expect([error.code, socket.destroyed]).toEqual(["VM_FAILED", true]);
});
