export type RemoteErrorCode =
  /** The server failed in a way that may pass, or did so until the deadline. */
  | "REMOTE_UNAVAILABLE"
  /** The server gave an answer that asking again will not change. */
  | "REMOTE_REFUSED"
  | "CACHE_IN_USE"
  | "CACHE_LIMIT"
  | "CACHE_WRITE_FAILED"
  | "CACHE_CLOSED";

export class RemoteError extends Error {
  override readonly name = "RemoteError";
  readonly code: RemoteErrorCode;

  constructor(code: RemoteErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

/** A failure that is worth another attempt. Every other error ends the attempts at once. */
export class TransientError extends RemoteError {
  /** How long the server asked to be left alone. */
  readonly retryAfterMs: number;

  constructor(message: string, options: ErrorOptions & { retryAfterMs?: number } = {}) {
    super("REMOTE_UNAVAILABLE", message, options);
    this.retryAfterMs = options.retryAfterMs ?? 0;
  }
}

export function closedError(): RemoteError {
  return new RemoteError("CACHE_CLOSED", "The cache or the source has been closed.");
}
