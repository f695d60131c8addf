import { randomUUID } from "node:crypto";
import { join } from "node:path";

// An upper directory holds numbered generations: each snapshot seals one and starts the next.
// The highest `N.flushed` says that generation N is durable, and that all before it are durable layers.
export type Part = "data" | "index" | "journal" | "flushed" | "failed";

const NAME_PATTERN = /^(0|[1-9]\d{0,11})\.(data|index|journal|flushed|failed)(\.new)?$/;
const NUMBER_DIGITS = 12;

/** The `userTag` of every data file, which gives the directory's layout a version. */
export const UPPER_TAG = "varve upper 1";

export function partPath(directory: string, generation: number, part: Part): string {
  return join(directory, `${generation}.${part}`);
}

export interface Listing {
  /** The highest flushed generation, or -1. */
  readonly flushed: number;
  readonly files: readonly { readonly name: string; readonly generation: number; readonly partial: boolean }[];
}

/** Other files in the directory are the caller's, and are left out. */
export function parseListing(names: readonly string[]): Listing {
  const matches = names.map((name) => NAME_PATTERN.exec(name)).filter((match) => match !== null);
  return {
    flushed: matches.reduce((last, match) => (match[2] === "flushed" ? Math.max(last, Number(match[1])) : last), -1),
    files: matches.map((match) => ({ name: match[0], generation: Number(match[1]), partial: match[3] !== undefined })),
  };
}

/** A generation's UUID ends in its number, by which a sealed layer is traced back to it. */
export function generationUuid(generation: number): string {
  return `${randomUUID().slice(0, -NUMBER_DIGITS).toUpperCase()}${String(generation).padStart(NUMBER_DIGITS, "0")}`;
}

export function generationOf(uuid: string | undefined): number {
  return Number(uuid?.slice(-NUMBER_DIGITS));
}
