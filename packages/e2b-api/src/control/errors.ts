import { GuestError, RuntimeError } from "@varve/runtime";
import type { FastifyBaseLogger } from "fastify";
import { ZodError, z } from "zod";
import { nodeNamedBy, refusalHeaders } from "./cluster-headers.ts";

const RUNTIME_STATUSES: Partial<Record<string, number>> = {
  BAD_REQUEST: 400,
  CLUSTER_UNAVAILABLE: 503,
  CONFLICT: 409,
  DATA_DIRECTORY_BUSY: 500,
  EDQUOT: 507,
  ENOSPC: 507,
  EXTENSION_FAILED: 502,
  FORBIDDEN: 403,
  HOST_UNFIT: 500,
  IMAGE_FORBIDDEN: 403,
  NODE_FULL: 503,
  NOT_FOUND: 404,
  OVERLAYBD_NO_SPACE: 507,
  QUOTA_EXCEEDED: 429,
  REPOSITORY_FAILED: 503,
  REPOSITORY_MISMATCH: 503,
  SANDBOX_MOVED: 421,
  SANDBOX_NOT_FOUND: 404,
  SANDBOX_PAUSED: 409,
  SANDBOX_RUNNING: 409,
  SHUTTING_DOWN: 503,
  SNAPSHOT_DAMAGED: 500,
  // Not 409, which SDKs take for "already done".
  SNAPSHOT_INCOMPATIBLE: 422,
  SNAPSHOT_NOT_FOUND: 404,
  STORAGE_FULL: 507,
  UNAVAILABLE: 503,
  UNKNOWN_FORMAT: 422,
  VM_FAILED: 500,
};

/** By `error_code`, where the status alone would lead SDKs to retry wrongly. */
const RETRY_HEADERS: Partial<Record<string, Record<string, string>>> = {
  CLUSTER_UNAVAILABLE: { "should-retry": "true", "retry-after": "1" },
  EXTENSION_FAILED: { "should-retry": "false" },
  NODE_FULL: { "should-retry": "true", "retry-after": "1" },
  QUOTA_EXCEEDED: { "should-retry": "false" },
  idempotency_in_progress: { "should-retry": "true", "retry-after": "1" },
};

/** SDKs read `code` as the status. */
export const errorSchema = z
  .object({
    code: z.int(),
    message: z.string(),
    error_code: z.string().optional(),
    nodeID: z.string().optional().describe("With 421: the node to ask"),
  })
  .meta({ id: "Error", description: "A refusal or a failure" });

export type ErrorBody = z.infer<typeof errorSchema>;

export class HttpError extends Error {
  readonly statusCode: number;
  readonly errorCode: string | undefined;

  constructor(statusCode: number, message: string, errorCode?: string) {
    super(message);
    this.statusCode = statusCode;
    this.errorCode = errorCode;
  }
}

/** Says that the request is another node's, and that nothing was done. A gateway repeats it there. */
export function movedTo(node: string): Error {
  const message = `This is on the node ${node}. Send the request to a gateway, or to that node.`;
  return Object.assign(new Error(message), { code: "SANDBOX_MOVED", node });
}

export function retryHeaders({ error_code = "", nodeID }: ErrorBody): Record<string, string> {
  return { ...RETRY_HEADERS[error_code], ...refusalHeaders(error_code, nodeID) };
}

/** For `catch` on the routes where E2B looks among running sandboxes alone. SDKs tell such a one by its 404. */
export function pausedAsNotFound(error: unknown): never {
  const isPaused = error instanceof RuntimeError && error.code === "SANDBOX_PAUSED";
  throw isPaused ? new HttpError(404, error.message, error.code) : error;
}

/** Logs what is the server's own fault, and shows the client nothing of a bug but that it was one. */
export function errorBody(error: unknown, logger: FastifyBaseLogger): ErrorBody {
  if (error instanceof SuppressedError) return errorBody(error.suppressed, logger);
  if (error instanceof HttpError)
    return { code: error.statusCode, message: error.message, error_code: error.errorCode };
  if (error instanceof ZodError) {
    const [{ path, message }] = error.issues;
    return { code: 400, message: `${path.join(".").slice(0, 200) || "The request"}: ${message}` };
  }
  if (error instanceof GuestError && !error.code.startsWith("GUEST_")) {
    const message = `The image or the sandbox's own state is in the way: ${error.message}`;
    return { code: 422, message, error_code: error.code };
  }
  if (error instanceof Error && "statusCode" in error && Number(error.statusCode) < 500) {
    return { code: Number(error.statusCode), message: error.message };
  }
  if (!(error instanceof Error && "code" in error && typeof error.code === "string")) {
    logger.error(error, "A request failed");
    return { code: 500, message: "The server met a fault of its own. Its log has the details." };
  }
  // The image converter names the system's error only in its message.
  const kind = error.code === "IMAGE_LOCAL" && /no space left on device/i.test(error.message) ? "ENOSPC" : error.code;
  const code = RUNTIME_STATUSES[kind] ?? (error.code.startsWith("IMAGE_") ? 422 : 500);
  if (code >= 500) logger.error(error.message);
  return { code, message: error.message, error_code: error.code, nodeID: nodeNamedBy(error) };
}
