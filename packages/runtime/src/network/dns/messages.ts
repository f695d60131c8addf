// Guests' queries are hostile, and so are answers, which may come from a tenant's own name server.
import { isIPv4 } from "node:net";
import type { Duplex } from "node:stream";
import packets, { type Answer, type Question } from "dns-packet";

export const DNS_PORT = 53;
export const RCODE = { ok: 0, serverFailure: 2, noSuchName: 3, notImplemented: 4, refused: 5 } as const;
export const QUERY_BYTES_MAX = 512;
/** Decoding takes time by the square of the size, through chains of pointers. This holds about 250 addresses. */
const ADDRESS_ANSWER_BYTES_MAX = 4096;
const HEADER_BYTES = 12;
const UDP_BYTES = { plain: 512, extended: 1232 };
const RESPONSE_OR_OPCODE = 0xf800;

export interface Query {
  readonly id: number;
  /** As the guest spelled it. */
  readonly question: Question;
  /** In lower case, with no final dot. */
  readonly name: string;
  /** The largest datagram that the guest takes, if it has said. */
  readonly udpBytes: number | undefined;
}

function decode(bytes: Buffer): packets.DecodedPacket | undefined {
  try {
    return packets.decode(bytes);
  } catch {
    return undefined;
  }
}

/** Gives `undefined` for anything but one plain question. */
export function parseQuery(bytes: Buffer): Query | undefined {
  if (bytes.length < HEADER_BYTES || bytes.length > QUERY_BYTES_MAX) return undefined;
  const [id, flags, questions, answers, authorities, additionals] = [0, 2, 4, 6, 8, 10].map((at) =>
    bytes.readUInt16BE(at),
  );
  if (flags & RESPONSE_OR_OPCODE || questions !== 1 || answers + authorities > 0 || additionals > 1) return undefined;
  const packet = decode(bytes);
  const [question, extra] = [packet?.questions?.[0], packet?.additionals?.[0]];
  if (question?.class !== "IN" || !/^(\.|([\w*-]{1,63}\.)*[\w-]{1,63})$/.test(question.name)) return undefined;
  const offered = extra?.type === "OPT" ? extra.udpPayloadSize : undefined;
  const udpBytes = offered && Math.max(UDP_BYTES.plain, Math.min(offered, UDP_BYTES.extended));
  return { id, question, name: question.name.toLowerCase(), udpBytes };
}

const extension = ({ udpBytes }: Query): Answer[] =>
  udpBytes ? [{ type: "OPT", name: ".", udpPayloadSize: udpBytes } as Answer] : [];

/** Nothing of the guest's packet goes out but the name that was checked, and the type. */
export function encodeQuery(query: Query, id: number): Buffer {
  const questions = [{ name: query.name, type: query.question.type }];
  return packets.encode({
    id,
    type: "query",
    flags: packets.RECURSION_DESIRED,
    questions,
    additionals: extension(query),
  });
}

export function encodeReply(query: Query, rcode: number, answers: Answer[] = []): Buffer {
  const flags = packets.RECURSION_DESIRED | packets.RECURSION_AVAILABLE | rcode;
  const { id, question } = query;
  return packets.encode({ id, type: "response", flags, questions: [question], answers, additionals: extension(query) });
}

export const rcodeOf = (reply: Buffer): number => reply[3] & 15;

const questionOf = (question: Question): Buffer => packets.encode({ questions: [question] }).subarray(HEADER_BYTES);

/** Gives an upstream's reply to `encodeQuery(query, id)` as a reply to the guest, or `undefined` if it is not one. */
export function readdress(reply: Buffer, query: Query, id: number): Buffer | undefined {
  const asked = questionOf({ ...query.question, name: query.name });
  const echoed = reply.subarray(HEADER_BYTES, HEADER_BYTES + asked.length);
  if (!echoed.equals(asked) || reply.readUInt16BE(0) !== id || reply[2] < 0x80) return undefined;
  reply.writeUInt16BE(query.id, 0);
  reply.set(questionOf(query.question), HEADER_BYTES);
  return reply;
}

/** Drops the addresses that `keeps` refuses from a reply to a query of type A, and gives the others. */
export function screenAddresses(
  reply: Buffer,
  query: Query,
  keeps: (address: string) => boolean,
): { reply: Buffer; addresses: string[] } {
  const answers = reply.length <= ADDRESS_ANSWER_BYTES_MAX ? decode(reply)?.answers : undefined;
  if (!answers) return { reply: encodeReply(query, RCODE.serverFailure), addresses: [] };
  const all = answers.filter((answer): answer is packets.StringAnswer => answer.type === "A");
  // The decoder does not notice an address that is cut short.
  const kept = all.filter(({ data }) => isIPv4(data) && keeps(data));
  const addresses = kept.map(({ data }) => data);
  if (kept.length === all.length) return { reply, addresses };
  const flattened = kept.map((answer) => ({ ...answer, name: query.question.name }));
  return { reply: encodeReply(query, RCODE.ok, flattened), addresses };
}

/** Tells the guest to ask again over TCP, if the reply is larger than it takes. */
export function fitDatagram(reply: Buffer, query: Query): Buffer {
  return reply.length <= (query.udpBytes || UDP_BYTES.plain) ? reply : encodeReply(query, packets.TRUNCATED_RESPONSE);
}

export const framed = (message: Buffer): Buffer =>
  Buffer.concat([Buffer.of(message.length >> 8, message.length & 255), message]);

/** The messages of a TCP stream, until it ends or announces one that is too large. */
export async function* unframe(stream: Duplex, bytesMax: number): AsyncGenerator<Buffer> {
  let [chunks, held, wanted] = [[] as Buffer[], 0, 2];
  for await (const chunk of stream.iterator({ destroyOnReturn: false })) {
    chunks.push(chunk);
    held += chunk.length;
    if (held < wanted) continue;
    let bytes = Buffer.concat(chunks);
    for (;;) {
      wanted = 2 + (bytes.length < 2 ? 0 : bytes.readUInt16BE(0));
      if (wanted > 2 + bytesMax) return;
      if (bytes.length < wanted) break;
      yield bytes.subarray(2, wanted);
      bytes = bytes.subarray(wanted);
    }
    [chunks, held] = [[bytes], bytes.length];
  }
}
