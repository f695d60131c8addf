// The host's side against an agent that sends what the real one never would.
import { once } from "node:events";
import { duplexPair } from "node:stream";
import { setImmediate } from "node:timers/promises";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { Batch, buffer } from "../../src/guest/batch.ts";
import { Channel } from "../../src/guest/channel.ts";
import { encodeFrame, FrameReader } from "../../src/guest/framing.ts";
import { Guest } from "../../src/guest/index.ts";
import { ProcessOutput } from "../../src/guest/process-output.ts";
import { FRAME, MARKER, STREAM_WINDOW, words } from "../../src/guest/protocol.ts";
import { GuestStream } from "../../src/guest/stream.ts";

const SEED = 20260101;
const NONCE = Buffer.from("0123456789abcdef");
const PROTOCOL_ERROR = expect.objectContaining({ code: "GUEST_PROTOCOL" });

const frame = (type: number, id: number, payload: Uint8Array = Buffer.alloc(0), detail = 0): Buffer =>
  Buffer.concat([words(type | (detail << 8), id, payload.length, 0), payload]);

async function greeted(version = 1): Promise<{ channel: Channel; send(bytes: Buffer): void }> {
  const [host, agent] = duplexPair();
  const channel = new Channel(host);
  const greeting = channel.greet(new Batch());
  const [hello] = await once(agent, "data");
  agent.on("error", () => {}).write(Buffer.concat([hello.subarray(4, 20), words(version), frame(FRAME.results, 0)]));
  await greeting;
  return { channel, send: (bytes) => agent.write(bytes) };
}

test("frames are found after any stale bytes, however they are cut", async () => {
  const frames = fc.array(
    fc.record({ type: fc.nat(255), detail: fc.nat(255), id: fc.nat(), payload: fc.uint8Array() }),
  );
  const property = fc.property(
    fc.uint8Array(),
    frames,
    fc.array(fc.integer({ min: 1, max: 50 }), { minLength: 1 }),
    (stale, sent, cuts) => {
      const encoded = sent.map(({ type, id, payload, detail }) => frame(type, id, payload, detail));
      const bytes = Buffer.concat([stale, NONCE.subarray(0, 15), NONCE, words(1), ...encoded]);
      const reader = new FrameReader(NONCE);
      const received = [];
      for (let offset = 0; offset < bytes.length; ) {
        const chunk = bytes.subarray(offset, offset + cuts[offset % cuts.length]);
        received.push(...reader.read(chunk));
        offset += chunk.length;
      }
      expect(received).toEqual(sent.map((one) => ({ ...one, payload: Buffer.from(one.payload) })));
    },
  );
  await fc.assert(property, { seed: SEED });
});

test.each([3, 100_000])(
  "no frame carries the marker of a hello, wherever it is split (after %i bytes)",
  async (padding) => {
    const cuts = fc.array(fc.nat(MARKER.length), { maxLength: 3 }).map((some) => [0, ...some.sort((a, b) => a - b)]);
    const property = fc.property(cuts, (starts) => {
      const parts = [Buffer.alloc(padding), ...starts.map((start, index) => MARKER.subarray(start, starts[index + 1]))];
      const encoded = Buffer.concat(encodeFrame(NONCE, { type: FRAME.batch, id: 1, detail: 0 }, parts));
      expect(encoded.includes(MARKER)).toBe(false);
      const unmasked = encoded.subarray(16, -4).map((byte, index) => byte ^ encoded[12 + (index % 4)]);
      expect(Buffer.concat(parts).equals(unmasked)).toBe(true);
    });
    await fc.assert(property, { seed: SEED, numRuns: 50 });
  },
);

test("an agent from a later release is refused by its version", async () => {
  await expect(greeted(2)).rejects.toThrow("protocol version 2");
});

test("a wait for the first answer can be given up", async () => {
  const [host] = duplexPair();
  const controller = new AbortController();
  const defaults = { env: {}, user: "", workingDir: "" };
  const connecting = Guest.connect(host, { hostname: "a", defaults, reseed: true, signal: controller.signal });
  controller.abort(new Error("enough"));
  await expect(connecting).rejects.toThrow("enough");
  expect(host.destroyed).toBe(true);
});

test.each([
  ["a frame of 4 GiB", words(FRAME.results, 1, 2 ** 32 - 1, 0)],
  ["too few results", frame(FRAME.results, 1, words(0))],
  ["more output than was asked for", frame(FRAME.results, 1, Buffer.concat([words(9, 0, 9), Buffer.alloc(9)]))],
  ["less output than it claims", frame(FRAME.results, 1, Buffer.concat([words(8, 0, 8), Buffer.alloc(7)]))],
  ["data in place of results", frame(FRAME.data, 1, words(0, 0, 0))],
  ["a flood for no stream", Buffer.concat(Array(70).fill(frame(FRAME.data, 99, Buffer.alloc(65536))))],
])("%s ends the session", async (_name, bytes) => {
  const { channel, send } = await greeted();
  const batch = new Batch();
  batch.call(0, [0, ...buffer(8)]);
  const running = channel.run(batch);
  send(bytes);
  await expect(running).rejects.toEqual(PROTOCOL_ERROR);
  await channel.closed;
});

test.each([
  ["data beyond its credit", frame(FRAME.data, 1, Buffer.alloc(STREAM_WINDOW + 1))],
  ["data after the end", Buffer.concat([frame(FRAME.end, 1), frame(FRAME.data, 1, Buffer.alloc(1))])],
  ["credit for nothing", frame(FRAME.credit, 1, words(1))],
  ["empty data, which costs no credit", frame(FRAME.data, 1)],
  ["a clean close before the end", frame(FRAME.close, 1, words(0))],
])("%s on a stream ends the session", async (_name, bytes) => {
  const { channel, send } = await greeted();
  const stream = new GuestStream(channel, { subject: "A stream" });
  send(bytes);
  await channel.closed;
  expect(stream.errored).toEqual(PROTOCOL_ERROR);
});

test("output that nobody reads cannot pile up on the host", async () => {
  const { channel, send } = await greeted();
  const reader = new ProcessOutput(channel, () => {}).addReader(7);
  send(Buffer.concat(Array(130_000).fill(frame(FRAME.data, 1, Buffer.alloc(1), 1))));
  await channel.closed;
  await expect(Array.fromAsync(reader)).rejects.toEqual(PROTOCOL_ERROR);
});

test("no run of frames escapes as an exception, or leaves a request waiting", async () => {
  const frames = fc.array(fc.tuple(fc.nat(9), fc.nat(4), fc.uint8Array({ maxLength: 13 }), fc.nat(3)), {
    size: "medium",
  });
  const property = fc.asyncProperty(frames, async (sent) => {
    const { channel, send } = await greeted();
    const stream = new GuestStream(channel, { subject: "A stream" });
    const reader = new ProcessOutput(channel, () => {}).addReader(7);
    const outcomes = Promise.allSettled([channel.run(new Batch()), stream.toArray(), Array.fromAsync(reader)]);
    for (const parts of sent) send(frame(...parts));
    await setImmediate();
    channel.close("The test is over.");
    for (const outcome of await outcomes)
      if (outcome.status === "rejected") expect(outcome.reason.name).toBe("GuestError");
  });
  await fc.assert(property, { seed: SEED, numRuns: 300 });
});
