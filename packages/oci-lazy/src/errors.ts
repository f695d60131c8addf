export type ImageErrorCode =
  | "IMAGE_BAD_REFERENCE"
  | "IMAGE_NOT_FOUND"
  | "IMAGE_LOGIN_REFUSED"
  /** What a caller with restricted access may not name. */
  | "IMAGE_FORBIDDEN"
  | "IMAGE_WRONG_PLATFORM"
  | "IMAGE_DIGEST_MISMATCH"
  /** A manifest, config, layer or file system that breaks its format. */
  | "IMAGE_INVALID"
  | "IMAGE_UNSUPPORTED"
  | "IMAGE_LIMIT"
  /** A registry that cannot be reached or trusted, or that refuses for a reason of its own. */
  | "IMAGE_REGISTRY"
  /** A setting of this machine, such as an auth file, or a fault of this machine, such as a full disk. */
  | "IMAGE_LOCAL";

export class ImageError extends Error {
  override readonly name = "ImageError";
  readonly code: ImageErrorCode;

  constructor(code: ImageErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

/** Quotes text from an image or a server, so that it can neither flood nor steer a terminal. */
export function quoted(text: string): string {
  const shown = text.length > 300 ? `${text.slice(0, 300)}…` : text;
  return JSON.stringify(shown).replace(/\p{Cc}/gu, "?");
}
