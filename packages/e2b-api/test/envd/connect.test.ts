import type { IncomingMessage } from "node:http";
import { Readable } from "node:stream";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { Codec, envelopeOf } from "../../src/envd/connect.ts";
import { Process } from "../../src/envd/gen/process_pb.ts";

function read(bytes: Buffer, cuts: readonly number[]): Promise<unknown[]> {
  const ends = [0, ...cuts.map((cut) => cut % (bytes.length + 1)).sort((a, b) => a - b), bytes.length];
  const chunks = ends.slice(1).map((end, index) => bytes.subarray(ends[index], end));
  const request = Object.assign(Readable.from(chunks), { headers: { "content-type": "application/connect+json" } });
  return Array.fromAsync(new Codec(request as IncomingMessage, Process.method.streamInput).readEach());
}

const frameOf = (tag: string): Buffer => envelopeOf(Buffer.from(JSON.stringify({ start: { process: { tag } } })));
const cuts = fc.array(fc.nat(), { maxLength: 30 });

test("frames are read alike however they are cut up, and a last one that is short is refused", async () => {
  const property = fc.asyncProperty(fc.array(fc.string(), { minLength: 1 }), cuts, async (tags, places) => {
    const bytes = Buffer.concat(tags.map(frameOf));
    const expected = tags.map((value) => ({ event: { value: { process: { selector: { value } } } } }));
    expect(await read(bytes, places)).toMatchObject(expected);
    await expect(read(bytes.subarray(0, -1), places)).rejects.toThrow("middle of a frame");
  });
  await fc.assert(property, { seed: 1 });
});

test("a frame that is too large is refused by its first bytes", async () => {
  await expect(read(Buffer.from([0, 255, 0, 0, 0]), [])).rejects.toThrow("may have 65 MiB");
});
