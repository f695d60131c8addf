// Docker's rules for quotes and variables in the instructions that no shell reads.
import { CliError } from "../errors.ts";

const NESTING_MAX = 32;
const WORD_CHARACTERS_MAX = 2 ** 20;

export type Variables = ReadonlyMap<string, string>;

/** A pattern's `*`, `?` and `[…]` as a regular expression's source. */
export function globSource(pattern: string, { lazy = false } = {}): string {
  const literal = (text: string): string => text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&");
  return pattern.replace(/\*+|\\(.)|\[(\^?)((?:\\.|[^\]\\])+)\]|./gs, (part, escaped, negation, set) => {
    if (set !== undefined) return `[${negation}${set}]`;
    if (part === "?") return ".";
    return part[0] === "*" ? `.*${lazy ? "?" : ""}` : literal(escaped ?? part);
  });
}

/** Splits at white space outside quotes, and leaves each word as it was written. */
export function splitWords(text: string, escapeCharacter: string): string[] {
  const mark = `\\${escapeCharacter}`;
  return text.match(new RegExp(`(?:${mark}.|'[^']*'|"(?:${mark}.|[^"${mark}])*"|\\S)+`, "gs")) ?? [];
}

function trimmed(value: string, operator: string, pattern: string): string {
  const longest = operator.length === 2;
  if (operator[0] === "#") return value.replace(new RegExp(`^${globSource(pattern, { lazy: !longest })}`, "s"), "");
  return new RegExp(`^(.*${longest ? "?" : ""})${globSource(pattern)}$`, "s").exec(value)?.[1] ?? value;
}

class Expansion {
  readonly #text: string;
  readonly #variables: Variables;
  readonly #escape: string;
  readonly #keepsQuotes: boolean;
  #at = 0;
  #depth = 0;

  constructor(text: string, variables: Variables, escapeCharacter: string, keepsQuotes: boolean) {
    this.#text = text;
    this.#variables = variables;
    this.#escape = escapeCharacter;
    this.#keepsQuotes = keepsQuotes;
  }

  /** Reads up to one of `stops`, which it takes too. In `double` quotes only a few characters can be escaped. */
  until(stops: string, double = this.#keepsQuotes): string {
    if (++this.#depth > NESTING_MAX) throw new CliError(`Variables may be nested ${NESTING_MAX} deep.`);
    let result = "";
    for (;;) {
      if (result.length > WORD_CHARACTERS_MAX) throw new CliError("A value may have 1 MiB.");
      const character = this.#text[this.#at++];
      if (character === undefined && stops !== "") throw new CliError(`A closing ${stops.at(-1)} is missing.`);
      if (character === undefined || stops.includes(character)) break;
      if (character === this.#escape) result += this.#escaped(double);
      else if (character === "$") result += this.#variable();
      else if (character === '"' && !double) result += this.until('"', true);
      else if (character === "'" && !double) result += this.#singleQuoted();
      else result += character;
    }
    this.#depth--;
    return result;
  }

  #escaped(double: boolean): string {
    const next = this.#text[this.#at] ?? "";
    const isSpecial = next === "$" || next === this.#escape || (next === '"' && !this.#keepsQuotes);
    if (double && !isSpecial) return this.#escape;
    this.#at += next.length;
    return next;
  }

  #singleQuoted(): string {
    const [start, end] = [this.#at, this.#text.indexOf("'", this.#at)];
    if (end < 0) throw new CliError("A closing ' is missing.");
    this.#at = end + 1;
    return this.#text.slice(start, end);
  }

  #take(pattern: RegExp): RegExpExecArray | null {
    pattern.lastIndex = this.#at;
    const match = pattern.exec(this.#text);
    this.#at += match?.[0].length ?? 0;
    return match;
  }

  #variable(): string {
    if (this.#text[this.#at] !== "{") {
      const name = this.#take(/\d+|\w+/y)?.[0];
      return name === undefined ? "$" : (this.#variables.get(name) ?? "");
    }
    const [, name, operator] = this.#take(/\{(\w+)(\}|:?[-+?]|##?|%%?|\/\/?)/y) ?? [];
    if (name === undefined) throw new CliError("Docker has no such form of variable. Work the value out in a RUN.");
    const value = this.#variables.get(name);
    if (operator === "}") return value ?? "";
    if (operator[0] === "/") {
      const pattern = new RegExp(globSource(this.until("/")), operator === "//" ? "gs" : "s");
      const replacement = this.until("}");
      return (value ?? "").replace(pattern, () => replacement);
    }
    const word = this.until("}");
    if (/[#%]/.test(operator)) return trimmed(value ?? "", operator, word);
    const isSet = operator[0] === ":" ? Boolean(value) : value !== undefined;
    if (operator.endsWith("+")) return isSet ? word : "";
    if (!isSet && operator.endsWith("?")) throw new CliError(`${name}: ${word || "it must have a value"}.`);
    return isSet ? (value ?? "") : word;
  }
}

/** Removes quotes, unless it `keepsQuotes` as a here-document does, and replaces variables. */
export function expand(
  text: string,
  variables: Variables,
  escapeCharacter: string,
  { keepsQuotes = false } = {},
): string {
  return new Expansion(text, variables, escapeCharacter, keepsQuotes).until("");
}
