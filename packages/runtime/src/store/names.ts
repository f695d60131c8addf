import { createHash } from "node:crypto";
import { RuntimeError } from "../errors.ts";

export const DEFAULT_TAG = "default";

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

/** `name` is canonical. */
export function splitName(name: string): { template: string; tag: string } {
  const [template, tag = DEFAULT_TAG] = name.split(":");
  return { template, tag };
}

export const taggedName = (template: string, tag: string): string => checkedName(`${template}:${tag}`);

/** The ID that a template keeps through all its builds and tags, and has on every server. */
export function templateIdOf(name: string): string {
  return `t${createHash("sha256").update(splitName(name).template).digest("hex").slice(0, 19)}`;
}

export const TEMPLATE_ID_PATTERN = /^t[0-9a-f]{19}$/;
