import { Code, ConnectError, EnvdClient } from "@varve/e2b-api/envd-client";
import { DEFAULT_TIMEOUT_SECONDS } from "../arguments.ts";
import { type Client, type SandboxConnection, segment } from "../client.ts";
import { CliError } from "../errors.ts";

const RENEW_MS = 60_000;

export interface Session {
  readonly sandboxId: string;
  readonly envd: EnvdClient;
}

export const hasConnectCode = (error: unknown, ...codes: Code[]): error is ConnectError =>
  error instanceof ConnectError && codes.includes(error.code);

/** Whether the server or the sandbox went away, as opposed to refusing. */
export const isCut = (error: unknown): boolean =>
  hasConnectCode(error, Code.Unavailable, Code.Aborted, Code.Canceled, Code.Unknown);

export const reasonOf = (error: unknown): string =>
  error instanceof ConnectError ? error.rawMessage : error instanceof Error ? error.message : String(error);

/** Keeps the sandbox from timing out for as long as `work` takes. */
export async function inSandbox<Result>(
  client: Client,
  sandbox: SandboxConnection,
  user: string | undefined,
  work: (session: Session) => Promise<Result>,
): Promise<Result> {
  const sandboxId = sandbox.sandboxID;
  using envd = new EnvdClient({
    url: client.url,
    ca: client.ca,
    sandboxId,
    accessToken: sandbox.envdAccessToken,
    user,
  });
  const renew = (): Promise<unknown> =>
    client.call("POST", `/sandboxes/${segment(sandboxId)}/refreshes`, { duration: DEFAULT_TIMEOUT_SECONDS });
  // If the sandbox is gone, the work itself says so.
  using _timer = setInterval(() => renew().catch(() => {}), RENEW_MS);
  try {
    return await work({ sandboxId, envd });
  } catch (cause) {
    if (!(cause instanceof ConnectError)) throw cause;
    const isUnexplained = isCut(cause) && !cause.rawMessage.includes("sandbox");
    const lost = `The connection to the sandbox was lost (${cause.rawMessage}). See 'varve ls'.`;
    throw new CliError(isUnexplained ? lost : cause.rawMessage, { cause });
  }
}
