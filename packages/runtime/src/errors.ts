export type RuntimeErrorCode =
  | "BAD_REQUEST"
  | "DATA_DIRECTORY_BUSY"
  | "HOST_UNFIT"
  | "NAME_TAKEN"
  | "REPOSITORY_FAILED"
  | "SANDBOX_NOT_FOUND"
  | "SANDBOX_PAUSED"
  | "SANDBOX_RUNNING"
  | "SHUTTING_DOWN"
  | "SNAPSHOT_DAMAGED"
  | "SNAPSHOT_INCOMPATIBLE"
  | "SNAPSHOT_NOT_FOUND"
  | "STORAGE_FULL"
  | "UNKNOWN_FORMAT"
  | "VM_FAILED";

/** An expected failure, whose message names the cause and the mend. */
export class RuntimeError extends Error {
  override readonly name = "RuntimeError";
  readonly code: RuntimeErrorCode;

  constructor(code: RuntimeErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

export function codeOf(error: unknown): string | undefined {
  return error instanceof Error && "code" in error && typeof error.code === "string" ? error.code : undefined;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
