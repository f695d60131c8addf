import { codeOf, messageOf } from "@varve/native/portable";

export type DeviceErrorCode =
  | "DEVICE_BAD_REQUEST"
  | "DEVICE_BUSY"
  | "DEVICE_DAEMON_FAILED"
  | "DEVICE_LIMIT"
  | "DEVICE_NOT_FOUND"
  | "DEVICE_READ_ONLY"
  | "DEVICE_UNSUPPORTED"
  | "DEVICE_VERSION";

/** An expected failure. What goes wrong in a layer or a registry keeps the code that its own package gave it. */
export class DeviceError extends Error {
  override readonly name = "DeviceError";
  readonly code: DeviceErrorCode | (string & {});

  constructor(code: DeviceErrorCode | (string & {}), message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

const CAUSES_MAX = 8;

/** The codes of an error and of its causes. */
export function causeCodes(error: unknown): (string | undefined)[] {
  const codes: (string | undefined)[] = [];
  for (let cause = error; codes.length < CAUSES_MAX && cause instanceof Error; cause = cause.cause)
    codes.push(codeOf(cause));
  return codes;
}

export function isFullDisk(error: unknown): boolean {
  return causeCodes(error).some((code) => code === "ENOSPC" || code === "EDQUOT");
}

/** An error as it crosses to another thread or process. One without a code is a fault of the daemon's. */
export function failureOf(error: unknown): { code: string; message: string } {
  if (error instanceof SuppressedError) return failureOf(error.suppressed);
  return { code: codeOf(error) ?? "DEVICE_DAEMON_FAILED", message: messageOf(error) };
}
