import { RuntimeError } from "../errors.ts";

const REFERENCE = /\\([$\\])|\$([a-zA-Z_]\w*)|\$\{([a-zA-Z_]\w*)(?::([-+])([^{}]*))?\}/g;
const VARIABLES_MAX = 2000;
const CHARACTERS_MAX = 2 ** 20;

const tooLarge = (): RuntimeError =>
  new RuntimeError(
    "BAD_REQUEST",
    `A template may have ${VARIABLES_MAX} variables, of 1 MiB in all. Put the rest in a file.`,
  );

type Pair = readonly [name: string, value: string];

export function checkVariables(pairs: readonly Pair[]): void {
  const characters = pairs.reduce((sum, [name, value]) => sum + name.length + value.length, 0);
  if (pairs.length > VARIABLES_MAX || characters > CHARACTERS_MAX) throw tooLarge();
}

/**
 * Replaces `$NAME`, `${NAME}`, `${NAME:-DEFAULT}` and `${NAME:+OTHER}` in each value, as E2B does. It counts as it goes,
 * since a short text can stand for gigabytes.
 */
export function expandVariables(pairs: readonly Pair[], variables: ReadonlyMap<string, string>): Pair[] {
  let charactersLeft = CHARACTERS_MAX;
  const expand = (text: string): string =>
    text.replace(REFERENCE, (_, escaped?: string, bare?: string, braced = "", operator = "", word = "") => {
      if (escaped) return escaped;
      const value = variables.get(bare ?? braced) ?? "";
      if (operator !== "" && (operator === "-") === (value === "")) return expand(word);
      charactersLeft -= value.length;
      if (charactersLeft < 0) throw tooLarge();
      return value;
    });
  return pairs.map(([name, text]) => [name, expand(text)]);
}
