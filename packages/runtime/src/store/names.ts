import { RuntimeError } from "../errors.ts";

const NAME_CHARACTERS_MAX = 200;
const NAME_PATTERN = /^(?:[a-z0-9_][a-z0-9_-]*\/)?[a-z0-9_][a-z0-9_-]*(?::[a-z0-9_][a-z0-9_.-]*)?$/;

/** Gives the one spelling of `[namespace/]name[:tag]`: in lower case, and without the tag `default`. */
export function canonicalName(text: string): string | undefined {
  const name = text.toLowerCase().replace(/:default$/, "");
  return name.length <= NAME_CHARACTERS_MAX && NAME_PATTERN.test(name) ? name : undefined;
}

export function checkedName(text: string): string {
  const name = canonicalName(text);
  if (name !== undefined) return name;
  throw new RuntimeError(
    "BAD_REQUEST",
    `A name is [namespace/]name[:tag], of at most ${NAME_CHARACTERS_MAX} letters, digits, "-" and "_". A tag may also have dots.`,
  );
}
