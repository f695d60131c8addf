import type { Sandbox } from "e2b";
import type { TestServer } from "./server.ts";

export interface MountRequest {
  readonly name: string;
  readonly path: string;
  readonly subPath?: string;
  readonly readOnly?: boolean;
}

/** Gives "ok", or the status and the message. */
async function outcomeOf(response: Response): Promise<string> {
  return response.ok ? "ok" : `${response.status} ${((await response.json()) as { message: string }).message}`;
}

export async function mount(server: TestServer, { sandboxId }: Sandbox, request: MountRequest): Promise<string> {
  return outcomeOf(await server.request("POST", `/sandboxes/${sandboxId}/volumes`, request));
}

export async function unmount(
  server: TestServer,
  { sandboxId }: Sandbox,
  path: string,
  force = false,
): Promise<string> {
  return outcomeOf(await server.request("DELETE", `/sandboxes/${sandboxId}/volumes?path=${path}&force=${force}`));
}
