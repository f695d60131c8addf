import { codeOf, messageOf } from "@varve/native/portable";

export type RuntimeErrorCode =
  | "BAD_REQUEST"
  | "CLUSTER_UNAVAILABLE"
  | "CONFLICT"
  | "DATA_DIRECTORY_BUSY"
  | "EXTENSION_FAILED"
  | "FORBIDDEN"
  | "HOST_UNFIT"
  | "NODE_FULL"
  | "NOT_FOUND"
  | "QUOTA_EXCEEDED"
  | "REPOSITORY_FAILED"
  | "REPOSITORY_MISMATCH"
  | "SANDBOX_MOVED"
  | "SANDBOX_NOT_FOUND"
  | "SANDBOX_PAUSED"
  | "SANDBOX_RUNNING"
  | "SHUTTING_DOWN"
  | "SNAPSHOT_DAMAGED"
  | "SNAPSHOT_INCOMPATIBLE"
  | "SNAPSHOT_NOT_FOUND"
  | "STORAGE_FULL"
  | "UNAVAILABLE"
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

const SQLITE_FULL = 13;

/** Recognises a full disk as each library and program reports it. */
export function storageFull(cause: unknown, directory: string): RuntimeError | undefined {
  if (cause instanceof RuntimeError && cause.code === "STORAGE_FULL") return cause;
  const full =
    ["ENOSPC", "EDQUOT", "OVERLAYBD_NO_SPACE"].includes(codeOf(cause) ?? "") ||
    (cause instanceof Error && "errcode" in cause && cause.errcode === SQLITE_FULL) ||
    /no space left on device/i.test(messageOf(cause));
  return full ? diskIsFull(directory, cause) : undefined;
}

export function diskIsFull(directory: string, cause: unknown): RuntimeError {
  const message = `The disk that holds ${directory} is full. Free some space, as with 'varve gc', and try again.`;
  return new RuntimeError("STORAGE_FULL", message, { cause });
}

export function damagedLayer(detail: string, cause?: unknown): RuntimeError {
  return new RuntimeError(
    "SNAPSHOT_DAMAGED",
    `A layer cannot be read: ${detail.replace(/\.$/, "")}. If it is damaged, restore it from a backup, or delete it and make its template again.`,
    { cause },
  );
}
