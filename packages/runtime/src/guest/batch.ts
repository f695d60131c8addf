// System calls for the agent to make in one round trip. A call can use what earlier ones returned.
import { GuestError, protocolError, systemError } from "./errors.ts";
import { ERRNO } from "./linux.ts";
import { CALLS_MAX, PAYLOAD_MAX, words } from "./protocol.ts";

const CALL_BYTES = 64;
const RESULT_BYTES = 12;
const KIND = { value: 0, input: 1, output: 2, filledOutput: 3, result: 4, outputInt: 5 } as const;
const FLAG = { sized: 1, opens: 2, opensPair: 4, keeps: 8 } as const;
const TOLERATE_ANY = 0xffff;
const NUL = Buffer.alloc(1);

/** As an argument, it stands for its result. If it has failed, the call that uses it is skipped. */
export interface Call {
  readonly kind: "call";
  readonly index: number;
}

type Reference =
  | Call
  | { readonly kind: "output"; readonly bytes: number; readonly sized: boolean; readonly initial?: Uint8Array }
  | { readonly kind: "outputInt"; readonly call: Call; readonly index: number }
  | { readonly kind: "input"; readonly offset: number };

/** Text and bytes are passed by pointer, and text ends in NUL. */
export type Argument = number | bigint | string | Uint8Array | Reference;

/** A structure that the call fills, or updates. */
export function structure(bytes: number | Uint8Array): Argument {
  if (typeof bytes === "number") return { kind: "output", bytes, sized: false };
  return { kind: "output", bytes: bytes.length, sized: false, initial: bytes };
}

/** A buffer and its length, for a call whose result says how much it filled. */
export const buffer = (bytes: number): [Argument, number] => [{ kind: "output", bytes, sized: true }, bytes];

export const intOf = (call: Call, index: number): Argument => ({ kind: "outputInt", call, index });

/** For names that need not be UTF-8. */
export const terminated = (bytes: Uint8Array): Buffer => Buffer.concat([bytes, NUL]);

export interface CallOptions {
  /** What an error message names. */
  readonly subject?: string;
  /** The errno after which the batch goes on. Any other failure ends it. */
  readonly tolerate?: number | "any";
  /** When the agent closes the descriptor that the call returns, unless something has taken it over. */
  readonly opens?: "for-batch" | "for-session" | "pair-for-batch";
}

const OPENS = { "for-batch": FLAG.opens, "for-session": FLAG.opens | FLAG.keeps, "pair-for-batch": FLAG.opensPair };

interface Planned extends CallOptions {
  readonly record: Buffer;
  readonly outputBytes: number;
  readonly sized: boolean;
}

export class Batch {
  readonly #calls: Planned[] = [];
  readonly #relocations: number[] = [];
  readonly #data: Uint8Array[] = [];
  #dataBytes = 0;
  #replyBytes = 0;

  get length(): number {
    return this.#calls.length;
  }

  /** Past this, a batch of many small jobs should be sent and another begun. */
  get isHalfFull(): boolean {
    return this.#calls.length >= CALLS_MAX / 2 || Math.max(this.#dataBytes, this.#replyBytes) >= PAYLOAD_MAX / 2;
  }

  call(number: number, args: readonly Argument[], options: CallOptions = {}): Call {
    const record = Buffer.allocUnsafe(CALL_BYTES).fill(0);
    let outputBytes = 0;
    let sized = false;
    for (const [slot, argument] of args.entries()) {
      const [kind, value] = this.#encode(argument);
      record[8 + slot] = kind;
      record.writeBigInt64LE(BigInt(value), 16 + 8 * slot);
      if (typeof argument === "object" && "kind" in argument && argument.kind === "output") {
        ({ bytes: outputBytes, sized } = argument);
      }
    }
    record.writeUInt16LE(number, 0);
    record.writeUInt16LE((sized ? FLAG.sized : 0) | (options.opens ? OPENS[options.opens] : 0), 2);
    record.writeUInt32LE(outputBytes, 4);
    record.writeUInt16LE(options.tolerate === "any" ? TOLERATE_ANY : (options.tolerate ?? 0), 14);
    this.#replyBytes += RESULT_BYTES + outputBytes;
    return { kind: "call", index: this.#calls.push({ ...options, record, outputBytes, sized }) - 1 };
  }

  /** Adds a call whose first argument is the number of calls that `body` adds after it. */
  enclose(number: number, args: readonly Argument[], body: () => void, options?: CallOptions): Call {
    const call = this.call(number, [0, ...args], options);
    body();
    this.#calls[call.index].record.writeUInt32LE(this.#calls.length - call.index - 1, 16);
    return call;
  }

  /** Pointers to each text and then a null one, as `execve` takes them. */
  vector(texts: readonly string[]): Argument {
    const table = Buffer.alloc(8 * (texts.length + 1));
    for (const [index, text] of texts.entries()) table.writeUInt32LE(this.#addText(text), 8 * index);
    const offset = this.#addData(table);
    for (const index of texts.keys()) this.#relocations.push(offset + 8 * index);
    return { kind: "input", offset };
  }

  /** A pointer to `outer`, whose eight bytes at `at` become a pointer to `inner`. */
  nested(outer: Buffer, at: number, inner: Uint8Array): Argument {
    outer.writeBigUInt64LE(BigInt(this.#addData(inner)), at);
    const offset = this.#addData(outer);
    this.#relocations.push(offset + at);
    return { kind: "input", offset };
  }

  encode(): Uint8Array[] {
    const bytes = 8 + CALL_BYTES * this.#calls.length + 4 * this.#relocations.length + this.#dataBytes;
    if (this.#calls.length > CALLS_MAX || Math.max(bytes, this.#replyBytes) > PAYLOAD_MAX) {
      throw new GuestError("BAD_ARGUMENT", "The request is too large for the sandbox. Pass long text in a file.");
    }
    return [
      words(this.#calls.length, this.#relocations.length),
      ...this.#calls.map((call) => call.record),
      new Uint8Array(Uint32Array.from(this.#relocations).buffer),
      ...this.#data,
    ];
  }

  decode(payload: Buffer): Results {
    return new Results(this.#calls, payload);
  }

  #encode(argument: Argument): [kind: number, value: number | bigint] {
    if (typeof argument === "number" || typeof argument === "bigint") return [KIND.value, argument];
    if (typeof argument === "string") return [KIND.input, this.#addText(argument)];
    if (argument instanceof Uint8Array) return [KIND.input, this.#addData(argument)];
    switch (argument.kind) {
      case "call":
        return [KIND.result, argument.index];
      case "input":
        return [KIND.input, argument.offset];
      case "output":
        return argument.initial ? [KIND.filledOutput, this.#addData(argument.initial)] : [KIND.output, 0];
      case "outputInt":
        return [KIND.outputInt, argument.index * 2 ** 32 + argument.call.index];
    }
  }

  #addText(text: string): number {
    if (text.includes("\0")) throw new GuestError("BAD_ARGUMENT", "Paths, arguments and variables cannot hold NUL.");
    return this.#addData(Buffer.from(`${text}\0`));
  }

  #addData(bytes: Uint8Array): number {
    this.#data.push(bytes);
    this.#dataBytes += bytes.length;
    return this.#dataBytes - bytes.length;
  }
}

/** What a batch's calls returned. The output of a call that succeeded has the length that the call asked for. */
export class Results {
  readonly #calls: readonly Planned[];
  readonly #values: number[] = [];
  readonly #outputs: Buffer[] = [];

  constructor(calls: readonly Planned[], payload: Buffer) {
    this.#calls = calls;
    let offset = RESULT_BYTES * calls.length;
    if (offset > payload.length) throw protocolError("too few results");
    for (const [index, call] of calls.entries()) {
      const value = Number(payload.readBigInt64LE(RESULT_BYTES * index));
      const bytes = payload.readUInt32LE(RESULT_BYTES * index + 8);
      const expected = value < 0 ? 0 : call.sized ? Math.min(value, call.outputBytes) : call.outputBytes;
      if (bytes !== expected || !Number.isSafeInteger(value)) throw protocolError("a result that no call can have");
      this.#values.push(value);
      this.#outputs.push(payload.subarray(offset, offset + bytes));
      offset += bytes;
    }
    if (offset !== payload.length) throw protocolError("results of the wrong length");
  }

  succeeded(call: Call): boolean {
    return this.#values[call.index] >= 0;
  }

  /** Zero for success, and `ECANCELED` for a call that was skipped. */
  errno(call: Call): number {
    return Math.max(0, -this.#values[call.index]);
  }

  value(call: Call): number {
    if (!this.succeeded(call)) throw this.#error(call.index);
    return this.#values[call.index];
  }

  output(call: Call): Buffer {
    this.value(call);
    return this.#outputs[call.index];
  }

  /** Throws for the call that ended the batch, if one did. */
  check(): this {
    const index = this.#calls.findLastIndex(({ tolerate }, position) => {
      const errno = -this.#values[position];
      return errno > 0 && errno !== ERRNO.ECANCELED && tolerate !== "any" && tolerate !== errno;
    });
    if (index >= 0) throw this.#error(index);
    return this;
  }

  #error(index: number): GuestError {
    const { subject, record } = this.#calls[index];
    return systemError(-this.#values[index], subject ?? `The sandbox's system call ${record.readUInt16LE(0)}`);
  }
}
