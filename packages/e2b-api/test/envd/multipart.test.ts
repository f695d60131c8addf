import { deepStrictEqual } from "node:assert";
import { Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { filePartsOf } from "../../src/envd/multipart.ts";
import { SpentChunks } from "../../src/envd/spent-chunks.ts";

const TYPE = "multipart/form-data; boundary=edge";

const encode = (parts: readonly (readonly [string, Uint8Array])[], field = "file"): Buffer =>
  Buffer.concat([
    ...parts.flatMap(([name, content]) => [
      Buffer.from(`--edge\r\nContent-Disposition: form-data; name="${field}"; filename="${name}"\r\n\r\n`),
      content,
      Buffer.from("\r\n"),
    ]),
    Buffer.from("--edge--\r\n"),
  ]);

async function* chunksOf(bytes: Buffer, size: number, onChunk = (): void => {}): AsyncGenerator<Buffer> {
  for (let offset = 0; offset < bytes.length; offset += size) {
    onChunk();
    yield bytes.subarray(offset, offset + size);
  }
}

async function parse(bytes: Buffer, size: number, whole: [string | undefined, Buffer][] = []): Promise<typeof whole> {
  for await (const { filename, content } of filePartsOf(TYPE, chunksOf(bytes, size))) {
    whole.push([filename, await buffer(content)]);
  }
  return whole;
}

test("parts come out as they went in, however the body is cut", async () => {
  const near = fc.constantFrom("", "\r\n", "\r\n--edg", "--edge", "\r").map((text) => Buffer.from(text));
  const large = fc.constant(Buffer.alloc(200_000, 7));
  const content = fc
    .oneof(near, large, fc.uint8Array().map(Buffer.from))
    .map((bytes) => Buffer.concat([Buffer.from("."), bytes]));
  const parts = fc.array(
    fc.tuple(fc.constantFrom("a", "dir/sub/é 字.txt", "/abs;x=1"), fc.oneof(content, fc.constant(Buffer.alloc(0)))),
    { minLength: 1 },
  );
  const property = fc.asyncProperty(parts, fc.integer({ min: 1, max: 200 }), async (sent, pieces) => {
    const bytes = encode(sent);
    // Vitest's own comparison of large buffers takes seconds.
    deepStrictEqual(await parse(bytes, Math.ceil(bytes.length / pieces)), sent);
  });
  await fc.assert(property, { seed: 20260101, numRuns: 40 });
});

test("a body that stops early never yields a part of a file as the whole", async () => {
  const parts = [["a", Buffer.from("first")] as const, ["b", Buffer.from("second")] as const];
  const bytes = encode(parts);
  for (let length = 0; length < bytes.length - "--\r\n".length; length++) {
    const whole: [string, Buffer][] = [];
    await expect(parse(bytes.subarray(0, length), 16, whole)).rejects.toMatchObject({ statusCode: 400 });
    expect(whole).toEqual(parts.slice(0, whole.length));
  }
});

test("the body is read no faster than its parts are", async () => {
  let chunks = 0;
  const body = chunksOf(encode(Array(1000).fill(["a", Buffer.from("small")])), 100, () => void chunks++);
  await filePartsOf(TYPE, body).next();
  expect(chunks).toBeLessThan(5);
});

test("other fields are passed over, and a quote in a name is restored", async () => {
  expect(await parse(encode([["a", Buffer.from("x")]], "other"), 64)).toEqual([]);
  expect(await parse(encode([["a%22b", Buffer.from("x")]]), 64)).toEqual([['a"b', Buffer.from("x")]]);
});

test("a body's chunks are freed behind the parts that have been read, and never before", async () => {
  const files = fc.array(fc.uint8Array({ maxLength: 3000, size: "max" }), { minLength: 1, maxLength: 5 });
  const property = fc.asyncProperty(files, fc.integer({ min: 20, max: 2000 }), async (contents, size) => {
    const sent = contents.map((content) => Buffer.concat([Buffer.from(".\r\n--edg!"), content]));
    const bytes = encode(sent.map((content) => ["a", content]));
    const chunks = (await Array.fromAsync(chunksOf(bytes, size))).map((chunk) =>
      Buffer.from(new Uint8Array(chunk).buffer),
    );
    const spent = new SpentChunks();
    const received: Buffer[] = [];
    for await (const { content } of filePartsOf(TYPE, spent.note(Readable.from(chunks)))) {
      received.push(Buffer.concat(await Array.fromAsync(spent.freeBehind(content), (piece) => Buffer.from(piece))));
    }
    expect(received).toEqual(sent);
    // Only those with the closing boundary or the last piece may be left.
    expect(chunks.filter((chunk) => chunk.length > 0).length).toBeLessThanOrEqual(3);
  });
  await fc.assert(property, { seed: 20260101, numRuns: 40 });
});
