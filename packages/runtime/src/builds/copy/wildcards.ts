export const hasWildcard = (text: string): boolean => /[*?[]/.test(text);

/** Matches one name as Docker does: `*`, `?`, `[a-z]` and `[^a-z]`. It never backtracks further than the last `*`. */
export function wildcardPattern(text: string): { test(name: string): boolean } {
  const parts = text.match(/\\.|\[\^?(?:\\.|[^\]\\])+\]|./gsu) ?? [];
  const accepts = (part: string, character: string): boolean => {
    if (!part.startsWith("[") || part === "[") return part === "?" || part.replace(/^\\(?=.)/s, "") === character;
    const negated = part[1] === "^";
    const ranges = part.slice(negated ? 2 : 1, -1).matchAll(/\\?(.)(?:-\\?(.))?/gsu);
    return ranges.some(([, low, high = low]) => low <= character && character <= high) !== negated;
  };
  const test = (name: string): boolean => {
    const characters = [...name];
    let [at, part, star, starAt] = [0, 0, -1, 0];
    while (at < characters.length) {
      if (parts[part] === "*") [star, starAt] = [part++, at];
      else if (part < parts.length && accepts(parts[part], characters[at])) [at, part] = [at + 1, part + 1];
      else if (star >= 0) [at, part] = [++starAt, star + 1];
      else return false;
    }
    return parts.slice(part).every((rest) => rest === "*");
  };
  return { test };
}
