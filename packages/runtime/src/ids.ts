import { randomBytes } from "node:crypto";

/** Twenty characters of `[a-z0-9]`, the first a letter, so that it can be a host name and is never taken for a number. */
export function newId(): string {
  const alphabet = "abcdefghijklmnopqrstuvwxyz234567";
  return Array.from(randomBytes(20), (byte, index) => alphabet[byte % (index === 0 ? 16 : 32)]).join("");
}

export const ID_PATTERN = /^[a-z][a-z0-9]{19}$/;

export function newToken(): string {
  return randomBytes(32).toString("hex");
}
