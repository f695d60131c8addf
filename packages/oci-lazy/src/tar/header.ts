import { ImageError, quoted } from "../errors.ts";

export const TAR_BLOCK = 512;

export function invalidTar(what: string): ImageError {
  return new ImageError("IMAGE_INVALID", `it is not a valid tar archive: ${what}`);
}

/** Shows a path of bytes, which is held as Latin-1, as the UTF-8 that it most likely is. */
export function shownPath(path: string): string {
  return quoted(Buffer.from(path, "latin1").toString());
}

/** The bytes of a field up to its first NUL, as Latin-1. */
export function textField(block: Buffer, start: number, length: number): string {
  let end = start;
  while (end < start + length && block[end] !== 0) end++;
  return block.toString("latin1", start, end);
}

/** Octal text, or GNU's big-endian two's complement, which the first bit announces. */
export function numberField(block: Buffer, start: number, length: number): number {
  if (block[start] & 0x80) {
    const value = Number(BigInt.asIntN(8 * length - 1, BigInt(`0x${block.toString("hex", start, start + length)}`)));
    if (!Number.isSafeInteger(value)) throw invalidTar("a number is too large");
    return value;
  }
  const end = start + length;
  let at = start;
  let value = 0;
  while (at < end && (block[at] === 0x20 || block[at] === 0)) at++;
  for (; at < end && block[at] >= 0x30 && block[at] <= 0x37; at++) value = 8 * value + block[at] - 0x30;
  if (at < end && block[at] !== 0x20 && block[at] !== 0) throw invalidTar("a header has text where a number belongs");
  return value;
}

export function decimal(text: string | undefined): number {
  if (!/^\d{1,15}$/.test(text ?? "")) throw invalidTar(`${quoted(text ?? "")} is not a whole number`);
  return Number(text);
}

/** Old writers summed signed bytes. */
export function hasValidChecksum(block: Buffer): boolean {
  let unsigned = 8 * 0x20;
  let highBytes = 0;
  for (let at = 0; at < TAR_BLOCK; at = at === 147 ? 156 : at + 1) {
    unsigned += block[at];
    highBytes += block[at] >>> 7;
  }
  const stated = Number.parseInt(block.toString("latin1", 148, 156).replaceAll("\0", " "), 8);
  return stated === unsigned || stated === unsigned - 256 * highBytes;
}

/** The records of a pax header, in order. Values are bytes, as Latin-1. */
export function paxRecords(body: Buffer): [key: string, value: string][] {
  const records: [string, string][] = [];
  for (let at = 0; at < body.length && body[at] !== 0; ) {
    const space = body.indexOf(" ", at);
    const end = at + decimal(body.toString("latin1", at, space));
    const equals = body.indexOf("=", space);
    if (equals < 0 || equals >= end || body[end - 1] !== 0x0a) throw invalidTar("a pax record is malformed");
    records.push([body.toString("latin1", space + 1, equals), body.toString("latin1", equals + 1, end - 1)]);
    at = end;
  }
  return records;
}

export function paxTime(text: string): { seconds: number; nanoseconds: number } {
  const match = /^(-?)(\d+)(?:\.(\d*))?$/.exec(text);
  if (!match) throw invalidTar(`${quoted(text)} is not a time`);
  const seconds = Number(match[2]);
  const nanoseconds = Number((match[3] ?? "").slice(0, 9).padEnd(9, "0"));
  if (!match[1]) return { seconds, nanoseconds };
  return nanoseconds === 0
    ? { seconds: -seconds, nanoseconds }
    : { seconds: -seconds - 1, nanoseconds: 1e9 - nanoseconds };
}
