import { cannotCopy, shown } from "./entry.ts";

/** As long as a name may be. */
const PATTERN_CHARACTERS_MAX = 255;

type Part = "*" | ((character: string) => boolean);

export const hasWildcard = (text: string): boolean => /[*?[]/.test(text);

function partOf(text: string): Part {
  if (text === "*") return text;
  if (text === "?") return () => true;
  if (!text.startsWith("[") || text === "[") {
    const literal = text.replace(/^\\(?=.)/s, "");
    return (character) => character === literal;
  }
  const negated = text[1] === "^";
  const ranges = [...text.slice(negated ? 2 : 1, -1).matchAll(/\\?(.)(?:-\\?(.))?/gsu)];
  return (character) => ranges.some(([, low, high = low]) => low <= character && character <= high) !== negated;
}

/** Matches one name as Docker does: `*`, `?`, `[a-z]` and `[^a-z]`. It never backtracks further than the last `*`. */
export function wildcardPattern(text: string): { test(name: string): boolean } {
  if (text.length > PATTERN_CHARACTERS_MAX)
    throw cannotCopy(`The pattern ${shown(text)} has over ${PATTERN_CHARACTERS_MAX} characters for one name.`);
  const parts = (text.match(/\\.|\[\^?(?:\\.|[^\]\\])+\]|./gsu) ?? []).map(partOf);
  const test = (name: string): boolean => {
    const characters = [...name];
    let [at, next, star, starAt] = [0, 0, -1, 0];
    while (at < characters.length) {
      const part = parts.at(next);
      if (part === "*") [star, starAt] = [next++, at];
      else if (part?.(characters[at])) [at, next] = [at + 1, next + 1];
      else if (star >= 0) [at, next] = [++starAt, star + 1];
      else return false;
    }
    return parts.slice(next).every((rest) => rest === "*");
  };
  return { test };
}
