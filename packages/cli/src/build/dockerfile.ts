// Reads a Dockerfile into instructions. The parser finds them, and each is then joined into the line that Docker sees.
import { DockerfileParser } from "dockerfile-ast";
import { CliError } from "../errors.ts";
import { splitWords } from "./words.ts";

export const DOCKERFILE_BYTES_MAX = 2 ** 20;
const INSTRUCTIONS_MAX = 5000;
const TAKES_FLAGS = ["FROM", "RUN", "COPY", "ADD", "HEALTHCHECK"];
const TAKES_HEREDOCS = ["RUN", "COPY", "ADD"];
const HEREDOC = /^\d*<<(?=(-?))\1\s*([^<\s][^<]*)$/;

export interface Heredoc {
  /** As it stands in the instruction, such as `<<-"EOF"`. */
  readonly marker: string;
  readonly name: string;
  /** As it was written. */
  readonly raw: string;
  /** Without the tabs that `<<-` removes. */
  readonly text: string;
  readonly expands: boolean;
}

export interface Instruction {
  /** `FILE:LINE` */
  readonly place: string;
  /** In upper case. */
  readonly keyword: string;
  readonly flags: readonly (readonly [name: string, value: string])[];
  /** What follows the flags. */
  readonly rest: string;
  readonly heredocs: readonly Heredoc[];
}

export interface Dockerfile {
  readonly name: string;
  readonly escapeCharacter: string;
  readonly instructions: readonly Instruction[];
}

class PlacedError extends CliError {}

export const errorAt = ({ place }: Pick<Instruction, "place">, message: string): CliError =>
  new PlacedError(`${place}: ${message}`);

/** Puts the instruction's place before any failure that has none yet. */
export async function at<T>(instruction: Instruction, work: () => Promise<T> | T): Promise<T> {
  try {
    return await work();
  } catch (error) {
    const isExpected = error instanceof SyntaxError || (error instanceof Error && "code" in error);
    throw isExpected && !(error instanceof PlacedError) ? errorAt(instruction, error.message) : error;
  }
}

/** Gives nothing for the shell form. */
export function jsonForm(text: string): string[] | undefined {
  try {
    const value: unknown = JSON.parse(text);
    return Array.isArray(value) && value.every((item) => typeof item === "string") ? value : undefined;
  } catch {
    return undefined;
  }
}

/** Comments and empty lines inside a continued line are dropped. */
function logicalLine(lines: readonly string[], start: number, escapeCharacter: string): { text: string; end: number } {
  let text = "";
  for (let index = start; index < lines.length; index++) {
    if (/^\s*(#|$)/.test(lines[index])) continue;
    const line = lines[index].trimEnd();
    if (!line.endsWith(escapeCharacter)) return { text: (text + line).trim(), end: index + 1 };
    text += line.slice(0, -1);
  }
  return { text: text.trim(), end: lines.length };
}

/** Joins `<<` to the word after it if a later line is that word, which tells `cat << EOF` from `$((1 << n))`. */
function markerWords(text: string, isEnded: (name: string) => boolean): string[] {
  return splitWords(text, "\\").map((word, index, words) => {
    const name = /^\d*<<-?$/.test(word) && /^(['"]?)([a-z_]\w*)\1$/i.exec(words[index + 1] ?? "")?.[2];
    return name && isEnded(name) ? `${word} ${words[index + 1]}` : word;
  });
}

function readInstruction(
  name: string,
  lines: readonly string[],
  start: number,
  escapeCharacter: string,
): [Instruction, end: number] {
  const place = `${name}:${start + 1}`;
  let { text, end } = logicalLine(lines, start, escapeCharacter);
  const takeWord = (word: string): string => {
    text = text.slice(word.length).trimStart();
    return word;
  };
  const keyword = takeWord(text.split(/\s/, 1)[0]).toUpperCase();
  const flags: [string, string][] = [];
  for (const word of TAKES_FLAGS.includes(keyword) ? splitWords(text, escapeCharacter) : []) {
    if (!word.startsWith("--")) break;
    const [flag, ...value] = takeWord(word).slice(2).split("=");
    if (flag === "") break;
    flags.push([flag, value.join("=")]);
  }

  const heredocs: Heredoc[] = [];
  const isEnded = (name: string): boolean => lines.some((line, index) => index >= end && line.trim() === name);
  for (const marker of TAKES_HEREDOCS.includes(keyword) && !jsonForm(text) ? markerWords(text, isEnded) : []) {
    const [, dash, quotedName] = HEREDOC.exec(marker) ?? [];
    if (quotedName === undefined) continue;
    const name = quotedName.replace(/['"\\]/g, "");
    const untabbed = (line: string): string => (dash ? line.replace(/^\t+/, "") : line);
    const last = lines.findIndex((line, index) => index >= end && untabbed(line) === name);
    if (last < 0)
      throw errorAt(
        { place },
        `The here-document never ends. It needs a line of only ${name}, with no space around it.`,
      );
    const body = lines.slice(end, last).map((line) => `${line}\n`);
    heredocs.push({
      marker,
      name,
      raw: body.join(""),
      text: body.map(untabbed).join(""),
      expands: name === quotedName,
    });
    end = last + 1;
  }
  return [{ place, keyword, flags, rest: text, heredocs }, end];
}

export function parseDockerfile(name: string, bytes: Uint8Array): Dockerfile {
  let source: string;
  try {
    source = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch (cause) {
    throw new CliError(`${name} is not UTF-8 text. Save it as UTF-8.`, { cause });
  }
  if (source.includes("\0")) throw new CliError(`${name} is not UTF-8 text. Save it as UTF-8.`);
  const lines = source.split(/\r\n?|\n/);
  const escapeCharacter = DockerfileParser.parse(lines.join("\n")).getEscapeCharacter();
  const instructions: Instruction[] = [];
  // The parser takes a quoted `<<WORD` for a here-document. After one, it starts again where Docker would.
  for (let next = 0, isDone = false; !isDone; ) {
    const shift = next - 1;
    const parsed = DockerfileParser.parse([`# escape=${escapeCharacter}`, ...lines.slice(next)].join("\n"));
    isDone = parsed.getInstructions().every((found) => {
      const { start, end } = found.getRange();
      const [instruction, after] = readInstruction(name, lines, start.line + shift, escapeCharacter);
      if (instructions.push(instruction) > INSTRUCTIONS_MAX)
        throw errorAt(instruction, `A Dockerfile may have ${INSTRUCTIONS_MAX} instructions.`);
      next = after;
      return next === end.line + shift + 1;
    });
  }
  return { name, escapeCharacter, instructions };
}
