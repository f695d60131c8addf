const REFERENCE = /\\([$\\])|\$([a-zA-Z_]\w*)|\$\{([a-zA-Z_]\w*)(?::([-+])([^{}]*))?\}/g;

/** Replaces `$NAME`, `${NAME}`, `${NAME:-DEFAULT}` and `${NAME:+OTHER}`, as E2B does in a variable's value. */
export function expandVariables(text: string, variables: ReadonlyMap<string, string>): string {
  return text.replace(REFERENCE, (_, escaped?: string, bare?: string, braced = "", operator = "", word = "") => {
    if (escaped) return escaped;
    const value = variables.get(bare ?? braced) ?? "";
    if (operator === "") return value;
    return (operator === "-") === (value === "") ? expandVariables(word, variables) : value;
  });
}
