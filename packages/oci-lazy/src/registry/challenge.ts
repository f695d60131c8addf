export interface Challenge {
  /** In lower case, as are the parameters' names. */
  readonly scheme: string;
  readonly parameters: Map<string, string>;
}

const ITEM = /([\w!#$%&'*+.^`|~-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?/g;

/** Reads `WWW-Authenticate`, which may hold several challenges, and commas inside quotes. */
export function parseChallenges(header: string | string[] | undefined): Challenge[] {
  const challenges: Challenge[] = [];
  for (const [, name, quotedValue, plainValue] of [header ?? []].flat().join(",").matchAll(ITEM)) {
    const value = quotedValue?.replace(/\\(.)/g, "$1") ?? plainValue;
    if (value === undefined) challenges.push({ scheme: name.toLowerCase(), parameters: new Map() });
    else challenges.at(-1)?.parameters.set(name.toLowerCase(), value);
  }
  return challenges;
}
