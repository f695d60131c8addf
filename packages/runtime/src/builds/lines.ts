import { StringDecoder } from "node:string_decoder";
import { stripVTControlCharacters } from "node:util";

const LINE_CHARACTERS_MAX = 4096;
const TAIL_LINES = 20;
const TAIL_CHARACTERS_MAX = 4096;

/** Cuts a process's streams into lines that are safe to print, and keeps the last few. */
export class Lines {
  readonly #onLine: ((line: string) => void) | undefined;
  readonly #streams = new Map<string, { decoder: StringDecoder; rest: string }>();
  readonly #tail: string[] = [];

  constructor(onLine?: (line: string) => void) {
    this.#onLine = onLine;
  }

  add(name: string, bytes: Buffer): void {
    const stream = this.#streams.get(name) ?? { decoder: new StringDecoder(), rest: "" };
    this.#streams.set(name, stream);
    // A progress bar redraws its line after a carriage return.
    const lines = (stream.rest + stream.decoder.write(bytes)).split(/[\r\n]+/);
    stream.rest = lines.at(-1)?.length ? (lines.pop() ?? "") : "";
    for (const line of lines) this.#emit(line);
    if (stream.rest.length < LINE_CHARACTERS_MAX) return;
    this.#emit(stream.rest);
    stream.rest = "";
  }

  /** Gives the tail. */
  end(): string {
    for (const { decoder, rest } of this.#streams.values()) this.#emit(rest + decoder.end());
    return this.#tail.join("\n").slice(-TAIL_CHARACTERS_MAX);
  }

  #emit(raw: string): void {
    for (let start = 0; start < raw.length; start += LINE_CHARACTERS_MAX) {
      const piece = raw.slice(start, start + LINE_CHARACTERS_MAX);
      const line = stripVTControlCharacters(piece).replace(/(?!\t)\p{Cc}/gu, "");
      if (line.trim() === "") continue;
      this.#onLine?.(line);
      if (this.#tail.push(line) > TAIL_LINES) this.#tail.shift();
    }
  }
}
