// How each failure appears to a client, in Connect and in plain HTTP.
import { Code, ConnectError } from "@connectrpc/connect";
import { GuestError, type GuestErrorCode, RuntimeError } from "@varve/runtime";
import { nodeNamedBy, refusalHeaders } from "../control/cluster-headers.ts";
import { HttpError } from "../control/errors.ts";

/** The SDKs look for these words to tell a sandbox that is gone from one that cannot be reached. */
const NOT_FOUND = "The sandbox was not found";
const PAUSED = `${NOT_FOUND} running, because it is paused. Connect to it to resume it`;

/** A refusal in envd's and the proxy's terms. The control plane, which shares `bodyOf`, takes it as one of its own. */
export class SandboxHttpError extends HttpError {
  /** More fields for the reply. */
  readonly details: Readonly<Record<string, unknown>>;
  readonly headers: Readonly<Record<string, string>>;

  constructor(
    statusCode: number,
    message: string,
    details: Record<string, unknown> = {},
    headers: Record<string, string> = {},
  ) {
    super(statusCode, message);
    this.details = details;
    this.headers = headers;
  }

  get body(): object {
    return { code: this.statusCode, message: this.message, ...this.details };
  }
}

export const sandboxNotFound = (sandboxId: string, paused = false): SandboxHttpError =>
  new SandboxHttpError(502, paused ? PAUSED : NOT_FOUND, { sandboxId });

/** AgentENV has statuses of its own for a sandbox that is gone or paused. */
export function inAgentEnvTerms(error: SandboxHttpError): SandboxHttpError {
  if (error.statusCode !== 502 || !error.message.startsWith(NOT_FOUND)) return error;
  return new SandboxHttpError(error.message === PAUSED ? 410 : 404, error.message, error.details);
}

type Outcome = readonly [code: Code, status: number];

const INVALID: Outcome = [Code.InvalidArgument, 400];
const UNAVAILABLE: Outcome = [Code.Unavailable, 502];
const NO_SPACE: Outcome = [Code.FailedPrecondition, 507];
/** The guest's kernel refused. That is the sandbox's state, and no fault of the server. */
const REFUSED: Outcome = [Code.FailedPrecondition, 409];
const OUTCOMES: Partial<Record<GuestErrorCode, Outcome>> = {
  BAD_ARGUMENT: INVALID,
  BAD_DIRECTORY: INVALID,
  E2BIG: INVALID,
  EDQUOT: NO_SPACE,
  EINVAL: INVALID,
  EISDIR: INVALID,
  ELOOP: INVALID,
  ENAMETOOLONG: INVALID,
  ENOENT: [Code.NotFound, 404],
  ENOSPC: NO_SPACE,
  ENOTDIR: INVALID,
  ESPIPE: INVALID,
  ESRCH: [Code.NotFound, 404],
  GUEST_CLOSED: UNAVAILABLE,
  GUEST_PROTOCOL: UNAVAILABLE,
  LIMIT_EXCEEDED: [Code.OutOfRange, 429],
  UNKNOWN_USER: [Code.Unauthenticated, 401],
};

const RUNTIME_STATUSES: Partial<Record<string, number>> = {
  CLUSTER_UNAVAILABLE: 503,
  SANDBOX_MOVED: 421,
  SHUTTING_DOWN: 503,
};

export const hasCode = (error: unknown, ...codes: GuestErrorCode[]): error is GuestError =>
  error instanceof GuestError && codes.includes(error.code);

function messageOf(error: GuestError): string {
  const reason = error.cause instanceof RuntimeError ? error.cause.code : undefined;
  // A client that is told less asks for the sandbox's health, which would wake it again.
  if (reason === "SANDBOX_PAUSED") return PAUSED;
  if (reason === "SANDBOX_NOT_FOUND") return `${NOT_FOUND}: the sandbox was killed or reached its end of life`;
  return error.message;
}

/** Nothing for an error that is a bug. */
export function toConnectError(error: unknown): ConnectError | undefined {
  if (error instanceof ConnectError) return error;
  if (error instanceof SandboxHttpError) return new ConnectError(error.message, Code.InvalidArgument);
  if (error instanceof GuestError) return new ConnectError(messageOf(error), (OUTCOMES[error.code] ?? REFUSED)[0]);
  return undefined;
}

/** Nothing for an error that is a bug. */
export function toHttpError(error: unknown, sandboxId?: string): SandboxHttpError | undefined {
  if (error instanceof SandboxHttpError) return error;
  if (error instanceof GuestError) {
    const [, status] = OUTCOMES[error.code] ?? REFUSED;
    return new SandboxHttpError(status, messageOf(error), status === 502 ? { sandboxId } : {});
  }
  if (!(error instanceof RuntimeError)) return undefined;
  if (sandboxId && (error.code === "SANDBOX_NOT_FOUND" || error.code === "SANDBOX_PAUSED")) {
    return sandboxNotFound(sandboxId, error.code === "SANDBOX_PAUSED");
  }
  const headers = refusalHeaders(error.code, nodeNamedBy(error));
  return new SandboxHttpError(RUNTIME_STATUSES[error.code] ?? 502, error.message, { sandboxId }, headers);
}
