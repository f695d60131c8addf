import { codeOf } from "@varve/native/portable";

/**
 * - `CORRUPT`: the bytes are wrong, and reading them again will not help.
 * - `UNSUPPORTED`: the bytes are sound, but of a kind that this library does not read.
 * - `NOT_SEALED`: the data file of a writable layer was given without its index file.
 * - `IO`, `NO_SPACE`: the system failed the request. `cause` holds its error.
 * - `INVALID_ARGUMENT`, `OUT_OF_RANGE`, `READ_ONLY`, `CLOSED`: the call was wrong, and changed nothing.
 * - `LIMIT`: the format cannot hold the result.
 * - `BUSY`: another opener holds the upper directory.
 */
export type OverlaybdErrorCode = `OVERLAYBD_${
  | "CORRUPT"
  | "UNSUPPORTED"
  | "NOT_SEALED"
  | "IO"
  | "NO_SPACE"
  | "INVALID_ARGUMENT"
  | "OUT_OF_RANGE"
  | "READ_ONLY"
  | "CLOSED"
  | "LIMIT"
  | "BUSY"}`;

export class OverlaybdError extends Error {
  override readonly name = "OverlaybdError";
  readonly code: OverlaybdErrorCode;

  constructor(code: OverlaybdErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

export function corrupt(name: string, position: number, problem: string): OverlaybdError {
  return new OverlaybdError(
    "OVERLAYBD_CORRUPT",
    `${name} is damaged at byte ${position}: ${problem}. Replace it with a sound copy.`,
  );
}

export function invalidArgument(message: string): OverlaybdError {
  return new OverlaybdError("OVERLAYBD_INVALID_ARGUMENT", message);
}

export function closed(name: string): OverlaybdError {
  return new OverlaybdError("OVERLAYBD_CLOSED", `Cannot use ${name}: it is closed.`);
}

/** Names what a system error interrupted, as in `read /layers/base at byte 512`. */
export function ioError(action: string, cause: unknown): OverlaybdError {
  if (cause instanceof OverlaybdError) return cause;
  const full = ["ENOSPC", "EDQUOT", "EFBIG"].includes(String(codeOf(cause)));
  // Node ends its messages with the system call and the path, which `action` gives already.
  const reason = cause instanceof Error ? cause.message.split(", ")[0] : String(cause);
  const message = `Cannot ${action}: ${reason}.${full ? " Free some space and try again." : ""}`;
  return new OverlaybdError(full ? "OVERLAYBD_NO_SPACE" : "OVERLAYBD_IO", message, { cause });
}

export function attemptSync<T>(action: string, work: () => T): T {
  try {
    return work();
  } catch (error) {
    throw ioError(action, error);
  }
}

export function attempt<T>(action: string, work: Promise<T>): Promise<T> {
  return work.catch((error: unknown) => Promise.reject(ioError(action, error)));
}
