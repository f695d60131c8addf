import { createSocket } from "node:dgram";
import { once } from "node:events";
import { appendFileSync, mkdtempDisposableSync, statSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { PassThrough } from "node:stream";
import packets, { type Answer, type Packet } from "dns-packet";
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import {
  encodeQuery,
  encodeReply,
  framed,
  parseQuery,
  type Query,
  rcodeOf,
  readdress,
  screenAddresses,
  unframe,
} from "../src/network/dns/messages.ts";
import { forward } from "../src/network/dns/upstream.ts";
import { RESOLVED_MAX } from "../src/network/policy.ts";
import { toText } from "../src/network/ranges.ts";
import { Resolutions } from "../src/network/resolutions.ts";

const asking = (name: string, rest: Packet = {}): Buffer =>
  packets.encode({ id: 7, questions: [{ name, type: "A" }], ...rest });
const query = parseQuery(asking("Allowed.Test")) as Query;
const address = (data: string): Answer => ({ type: "A", name: "allowed.test", data });
const withOption = {
  additionals: [{ type: "OPT", name: ".", options: [{ code: 10, data: Buffer.from("secret") }] }],
} as Packet;

function mutations(original: Buffer): fc.Arbitrary<Buffer> {
  const byte = fc.oneof(fc.nat(255), fc.constantFrom(0, 1, 12, 46, 0xc0));
  const edits = fc.array(fc.tuple(fc.nat(original.length - 1), byte), { maxLength: 4 });
  return fc.tuple(edits, fc.option(fc.nat(original.length))).map(([changes, length]) => {
    const bytes = Buffer.from(original);
    for (const [at, value] of changes) bytes[at] = value;
    return bytes.subarray(0, length ?? undefined);
  });
}

describe("a guest's query", () => {
  test("carries nothing out but its name in lower case, and its type", () => {
    const parsed = parseQuery(asking("Allowed.Test", withOption)) as Query;
    const sent = packets.decode(encodeQuery(parsed, 9));
    expect(sent).toMatchObject({ id: 9, questions: [{ name: "allowed.test" }], additionals: [{ options: [] }] });
  });

  test("is ignored unless it is one plain question", () => {
    const questions = ["allowed.test", "secret.example"].map((name) => ({ name, type: "A" }) as const);
    const bad = [
      packets.encode({ questions }),
      asking("allowed.test", { type: "response" }),
      asking("allowed.test", { answers: [address("1.1.1.1")] }),
      asking("secret.example\0.allowed.test"),
      Buffer.concat([asking("allowed.test"), Buffer.alloc(512)]),
    ];
    expect(bad.map(parseQuery)).toEqual(bad.map(() => undefined));
  });

  test("however damaged, goes out under the very name that was checked, or not at all", async () => {
    const property = fc.property(mutations(asking("www.allowed.test", withOption)), (bytes) => {
      const parsed = parseQuery(bytes);
      if (!parsed) return;
      expect(packets.decode(encodeQuery(parsed, 1)).questions?.[0].name).toBe(parsed.name);
      expect(packets.decode(encodeReply(parsed, 0)).id).toBe(parsed.id);
    });
    await fc.assert(property, { seed: 1, numRuns: 5000 });
  });

  test("is found in a stream however that is cut, up to one that is too large", async () => {
    const messages = [Buffer.from("one"), Buffer.alloc(0), Buffer.alloc(300, 1)];
    const bytes = Buffer.concat([...messages, Buffer.alloc(513), Buffer.from("after")].map(framed));
    for (const size of [1, 2, 7, bytes.length]) {
      const stream = new PassThrough({ objectMode: true });
      for (let at = 0; at < bytes.length; at += size) stream.write(bytes.subarray(at, at + size));
      expect(await Array.fromAsync(unframe(stream, 512))).toEqual(messages);
    }
  });
});

describe("an upstream's reply", () => {
  const reply = (id: number, name = "allowed.test"): Buffer =>
    asking(name, { id, type: "response", answers: ["10.0.0.1", "203.0.113.9"].map(address) });

  test("counts only with the ID and the question that were sent", () => {
    expect([reply(2), reply(1, "another.test"), Buffer.alloc(1)].map((bad) => readdress(bad, query, 1))).toEqual(
      Array(3).fill(undefined),
    );
    expect(packets.decode(readdress(reply(1), query, 1) as Buffer)).toMatchObject({
      id: 7,
      questions: [{ name: "Allowed.Test" }],
    });
  });

  test("however damaged, gives the guest no address that was screened out", async () => {
    const keeps = (text: string): boolean => !text.startsWith("10.");
    expect(screenAddresses(reply(1), query, keeps).addresses).toEqual(["203.0.113.9"]);
    const property = fc.property(mutations(reply(1)), (bytes) => {
      const screened = screenAddresses(bytes, query, keeps);
      const given = packets
        .decode(screened.reply)
        .answers?.flatMap((answer) => (answer.type === "A" ? answer.data : []));
      expect(given).toEqual(screened.addresses.filter(keeps));
    });
    await fc.assert(property, { seed: 1, numRuns: 5000 });
  });

  test("comes from the next server when one fails", async () => {
    await using sockets = new AsyncDisposableStack();
    const serve = async (rcode: number): Promise<{ host: string; port: number }> => {
      const socket = sockets.use(createSocket("udp4")).bind(0, "127.0.0.1");
      socket.on("message", (bytes, { port }) =>
        socket.send(encodeReply(parseQuery(bytes) as Query, rcode), port, "127.0.0.1"),
      );
      await once(socket, "listening");
      return { host: "127.0.0.1", port: socket.address().port };
    };
    const [refusing, working] = [await serve(5), await serve(3)];
    const { signal } = new AbortController();
    expect(rcodeOf(await forward(query, "udp", [refusing, working], signal))).toBe(3);
    expect(rcodeOf(await forward(query, "udp", [refusing], signal))).toBe(2);
  });
});

test("the latest addresses are kept, in a file of bounded size that survives a torn write", () => {
  using directory = mkdtempDisposableSync(join(tmpdir(), "varve-names-"));
  const path = join(directory.path, "names");
  const written = new Resolutions(path);
  written.judge({ lists: (name) => name !== "other.test", permits: (number) => number < 2 ** 24 });
  for (let index = 0; index < 5 * RESOLVED_MAX; index++) written.save(written.add([["a.test", toText(index)]]));
  expect(statSync(path).size).toBeLessThan(2.1 * RESOLVED_MAX * 27);
  appendFileSync(path, '\n[["torn.te');
  written.save(written.add([["b.test", "1.1.1.1"]]));
  const read = new Resolutions(path);
  read.load();
  expect(read.names()).toHaveLength(RESOLVED_MAX);
  expect(read.names()).toEqual(written.names());
  expect(written.addresses().size).toBe(RESOLVED_MAX - 1);
  expect(written.add([["other.test", "2.2.2.2"]])).toEqual([]);
});
