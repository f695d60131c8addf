import { getSystemErrorMap } from "node:util";
import { ERRNO } from "./linux.ts";

/**
 * An errno's name stands for a call that the guest's kernel refused. `GUEST_CLOSED` means that the connection is
 * over, and `GUEST_PROTOCOL` that it was ended because of what the guest sent.
 */
export type GuestErrorCode =
  | keyof typeof ERRNO
  | "BAD_ARGUMENT"
  | "BAD_DIRECTORY"
  | "GUEST_CLOSED"
  | "GUEST_PROTOCOL"
  | "LIMIT_EXCEEDED"
  | "UNKNOWN_USER";

export class GuestError extends Error {
  override readonly name = "GuestError";
  readonly code: GuestErrorCode;

  constructor(code: GuestErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

const NAMES = Object.keys(ERRNO) as (keyof typeof ERRNO)[];

export function systemError(errno: number, subject: string): GuestError {
  const name = NAMES.find((candidate) => ERRNO[candidate] === errno);
  return new GuestError(
    name ?? "EIO",
    `${subject}: ${getSystemErrorMap().get(-errno)?.[1] ?? name ?? `error ${errno}`}`,
  );
}

/** Whether the guest's kernel refused a call, which leaves the connection sound. */
export const isSystemError = (error: unknown): boolean => error instanceof GuestError && error.code in ERRNO;

export function protocolError(what: string): GuestError {
  return new GuestError("GUEST_PROTOCOL", `The sandbox's agent sent ${what}, so its connection was closed.`);
}
