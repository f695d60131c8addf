// The Connect protocol's bodies. docs/guest.md says why its library's server is not used.
import type { IncomingMessage } from "node:http";
import { promisify } from "node:util";
import { gunzip } from "node:zlib";
import {
  create,
  type DescMessage,
  type DescMethod,
  fromBinary,
  fromJsonString,
  type Message,
  toBinary,
  toJsonString,
} from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import { invalid } from "./call.ts";
import { SandboxHttpError } from "./errors.ts";
import { Process } from "./gen/process_pb.ts";
import { bodyOf, headerOf } from "./http.ts";

/** Decoded, a list of empty items takes fifty times its size, and one server holds every team's. */
const MESSAGE_BYTES_MAX = 8 << 20;
/** Room for 48 MiB of a command's input, as JSON carries it. These messages have no lists. */
const INPUT_BYTES_MAX = 65 << 20;
const INPUT_METHODS: readonly DescMethod[] = [Process.method.sendInput, Process.method.streamInput];
const LARGE_JSON_VALUES_MAX = 10_000;
const ENVELOPE = { bytes: 5, compressed: 1, end: 2 };
const CONTENT_TYPE = /^application\/(connect\+)?(json|proto)(?: *;.*)?$/i;
const STATUSES: Partial<Record<Code, number>> = {
  [Code.Canceled]: 499,
  [Code.InvalidArgument]: 400,
  [Code.DeadlineExceeded]: 504,
  [Code.NotFound]: 404,
  [Code.AlreadyExists]: 409,
  [Code.ResourceExhausted]: 429,
  [Code.FailedPrecondition]: 400,
  [Code.OutOfRange]: 400,
  [Code.Unavailable]: 503,
  [Code.Unauthenticated]: 401,
};

export const statusOf = ({ code }: ConnectError): number => STATUSES[code] ?? 500;

export function jsonOf({ code, rawMessage }: ConnectError): object {
  return { code: Code[code].replace(/\B[A-Z]/g, "_$&").toLowerCase(), message: rawMessage };
}

export function envelopeOf(payload: Uint8Array, flags = 0): Buffer {
  const envelope = Buffer.allocUnsafe(ENVELOPE.bytes + payload.length);
  envelope[0] = flags;
  envelope.writeUInt32BE(payload.length, 1);
  envelope.set(payload, ENVELOPE.bytes);
  return envelope;
}

export function endOfStream(error?: ConnectError): Buffer {
  return envelopeOf(Buffer.from(JSON.stringify({ error: error && jsonOf(error) })), ENVELOPE.end);
}

export function timeoutOf(request: IncomingMessage): number | undefined {
  const text = headerOf(request, "connect-timeout-ms");
  if (text === undefined) return undefined;
  if (!/^\d{1,10}$/.test(text)) throw invalid("Connect-Timeout-Ms must be a timeout of up to 10 digits.");
  return Number(text);
}

/** Counts without parsing, since even fields that nobody knows are built before they are dropped. */
function checkIsFlat(json: Buffer): void {
  let values = 0;
  for (const mark of Buffer.from("[{,")) {
    for (let at = json.indexOf(mark); at >= 0; at = json.indexOf(mark, at + 1)) {
      if (++values > LARGE_JSON_VALUES_MAX) throw invalid("A message of this size may be large only in its input.");
    }
  }
}

/** Reads one call's requests, and writes its replies in the same format. */
export class Codec {
  readonly contentType: string;
  readonly #request: IncomingMessage;
  readonly #method: DescMethod;
  readonly #isJson: boolean;
  readonly #isGzip: boolean;
  readonly #bytesMax: number;

  constructor(request: IncomingMessage, method: DescMethod) {
    const prefix = method.methodKind === "unary" ? "" : "connect+";
    const [, given = "", format] = CONTENT_TYPE.exec(request.headers["content-type"] ?? "") ?? [];
    if (!format || given.toLowerCase() !== prefix) {
      throw new SandboxHttpError(415, `Content-Type must be application/${prefix}json or application/${prefix}proto.`);
    }
    const encodingHeader = prefix ? "connect-content-encoding" : "content-encoding";
    const encoding = headerOf(request, encodingHeader)?.toLowerCase() ?? "identity";
    if (encoding !== "identity" && encoding !== "gzip") {
      throw new SandboxHttpError(415, `The encoding must be gzip or absent, and is ${encoding}.`);
    }
    this.contentType = `application/${prefix}${format.toLowerCase()}`;
    this.#request = request;
    this.#method = method;
    this.#isJson = format.toLowerCase() === "json";
    this.#isGzip = encoding === "gzip";
    this.#bytesMax = INPUT_METHODS.includes(method) ? INPUT_BYTES_MAX : MESSAGE_BYTES_MAX;
  }

  /** For a method that takes one message. */
  async readOne(): Promise<Message> {
    const body = await this.#wholeBody();
    if (this.#method.methodKind === "unary") return this.#decode(body, this.#isGzip);
    if (body.length >= ENVELOPE.bytes) this.#checkSize(body.readUInt32BE(1));
    if (body.length < ENVELOPE.bytes || body.length !== ENVELOPE.bytes + body.readUInt32BE(1)) {
      throw invalid("The body must be one whole frame: a byte of flags, four of length, and the message.");
    }
    return this.#open(body);
  }

  /** For a stream of requests, which may be silent for any time. */
  async *readEach(): AsyncGenerator<Message> {
    let [chunks, bytes, wanted] = [[] as Buffer[], 0, ENVELOPE.bytes];
    for await (const chunk of bodyOf(this.#request, Infinity)) {
      chunks.push(chunk);
      bytes += chunk.length;
      while (bytes >= wanted) {
        const held = chunks.length === 1 ? chunks[0] : Buffer.concat(chunks);
        this.#checkSize(held.readUInt32BE(1));
        const end = ENVELOPE.bytes + held.readUInt32BE(1);
        [chunks, wanted] = [[held], end];
        if (bytes < end) break;
        yield await this.#open(held.subarray(0, end));
        [chunks, bytes, wanted] = [[held.subarray(end)], bytes - end, ENVELOPE.bytes];
      }
    }
    if (bytes > 0) throw invalid("The body ends in the middle of a frame.");
  }

  encode(reply: object): Uint8Array {
    const schema: DescMessage = this.#method.output;
    const message = create(schema, reply as Record<string, unknown>);
    return this.#isJson ? Buffer.from(toJsonString(schema, message)) : toBinary(schema, message);
  }

  async #wholeBody(): Promise<Buffer> {
    const request = this.#request;
    const length = Number(request.headers["content-length"]);
    // Nearly every body has come with its headers.
    if (length > 0 && request.readableLength === length) return request.read();
    if (length > 0) this.#checkSize(length - ENVELOPE.bytes);
    const chunks: Buffer[] = [];
    let bytes = 0;
    for await (const chunk of bodyOf(request)) {
      bytes += chunk.length;
      this.#checkSize(bytes - ENVELOPE.bytes);
      chunks.push(chunk);
    }
    return Buffer.concat(chunks);
  }

  #open(envelope: Buffer): Promise<Message> {
    const isCompressed = envelope[0] === ENVELOPE.compressed && this.#isGzip;
    if (envelope[0] !== 0 && !isCompressed)
      throw invalid(`A frame of this request cannot have the flags ${envelope[0]}.`);
    return this.#decode(envelope.subarray(ENVELOPE.bytes), isCompressed);
  }

  async #decode(body: Buffer, isCompressed: boolean): Promise<Message> {
    // Clients leave an empty message as it is, whatever encoding they name.
    const bytes = isCompressed && body.length > 0 ? await this.#decompress(body) : body;
    if (this.#isJson && bytes.length > MESSAGE_BYTES_MAX) checkIsFlat(bytes);
    const schema = this.#method.input;
    try {
      if (!this.#isJson) return fromBinary(schema, bytes, { readUnknownFields: false });
      return fromJsonString(schema, bytes.toString(), { ignoreUnknownFields: true });
    } catch (error) {
      throw invalid(`The body is not a valid ${schema.name} message: ${(error as Error).message.slice(0, 500)}`);
    }
  }

  #decompress(body: Buffer): Promise<Buffer> {
    return promisify(gunzip)(body, { maxOutputLength: this.#bytesMax }).catch((error) => {
      if (error.code === "ERR_BUFFER_TOO_LARGE") this.#checkSize(Infinity);
      throw invalid("The message cannot be decompressed as gzip.");
    });
  }

  #checkSize(bytes: number): void {
    if (bytes <= this.#bytesMax) return;
    const limit = `A message to ${this.#method.name} may have ${this.#bytesMax >> 20} MiB.`;
    throw new ConnectError(limit, Code.ResourceExhausted);
  }
}
