import { request as httpRequest, type IncomingMessage, type OutgoingHttpHeaders } from "node:http";
import { text } from "node:stream/consumers";
import { Sandbox, type SandboxOpts } from "e2b";
import type { TestServer } from "../../../../test/support/server.ts";

export interface Reply {
  readonly status: number;
  readonly headers: IncomingMessage["headers"];
  readonly body: string;
}

export interface RawRequest {
  readonly method?: string;
  readonly headers?: OutgoingHttpHeaders;
  readonly body?: string | Uint8Array;
}

/** Not `fetch`, which chooses some headers itself. */
export function send(server: TestServer, path: string, { method, headers, body }: RawRequest = {}): Promise<Reply> {
  return new Promise((resolve, reject) => {
    const options = { path, method: method ?? (body === undefined ? "GET" : "POST"), headers };
    httpRequest(server.url, options, (reply) =>
      text(reply).then((body) => resolve({ status: reply.statusCode ?? 0, headers: reply.headers, body }), reject),
    )
      .on("error", reject)
      .end(body);
  });
}

export interface Subject {
  readonly sandbox: Sandbox;
  readonly accessToken: string;
  /** Those that reach its envd. */
  readonly headers: Record<string, string>;
}

export const routing = ({ sandboxId }: Sandbox, port: number): Record<string, string> => ({
  "e2b-sandbox-id": sandboxId,
  "e2b-sandbox-port": `${port}`,
});

export async function createSubject(server: TestServer, options: SandboxOpts = {}): Promise<Subject> {
  const sandbox = await Sandbox.create({ ...server.sdk, timeoutMs: 900_000, ...options });
  const detail = await server.request("GET", `/sandboxes/${sandbox.sandboxId}`);
  const { envdAccessToken: accessToken } = (await detail.json()) as { envdAccessToken: string };
  return { sandbox, accessToken, headers: { ...routing(sandbox, 49983), "x-access-token": accessToken } };
}
