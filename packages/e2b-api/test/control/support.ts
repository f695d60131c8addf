import { once } from "node:events";
import { createServer, type RequestListener } from "node:http";
import type { AddressInfo } from "node:net";
import type { TestServer } from "../../../../test/support/server.ts";

export type Json = ReturnType<typeof JSON.parse>;

export interface Answer {
  readonly status: number;
  readonly headers: Headers;
  /** Parsed if it is JSON. */
  readonly body: Json;
}

/** `route` is `METHOD /path`. A string goes as it is, and any other body as JSON. */
export type Send = (route: string, body?: unknown, headers?: Record<string, string>) => Promise<Answer>;

export function sender(server: TestServer, key?: string): Send {
  return async (route, body, extra) => {
    const [method, path] = route.split(" ");
    const headers = { ...(key && { "x-api-key": key }), "content-type": "application/json", ...extra };
    const payload = body === undefined || typeof body === "string" ? body : JSON.stringify(body);
    const response = await fetch(server.url + path, { method, headers, body: payload });
    const text = await response.text();
    const isJson = text !== "" && response.headers.get("content-type")?.startsWith("application/json");
    return { status: response.status, headers: response.headers, body: isJson ? JSON.parse(text) : text };
  };
}

/** Gives the body of a request that must succeed. */
export async function made(answer: Promise<Answer>): Promise<Json> {
  const { status, body } = await answer;
  if (status >= 300) throw new Error(`${status}: ${body.message}`);
  return body;
}

export interface LoopbackServer extends Disposable {
  /** `127.0.0.1:PORT` */
  readonly host: string;
}

export async function serveOnLoopback(listener: RequestListener): Promise<LoopbackServer> {
  const server = createServer(listener);
  await once(server.listen(0, "127.0.0.1"), "listening");
  return {
    host: `127.0.0.1:${(server.address() as AddressInfo).port}`,
    [Symbol.dispose]: () => server.close().closeAllConnections(),
  };
}

export interface Operation {
  /** `METHOD /path/{parameter}` */
  readonly route: string;
  readonly access: "TeamKey" | "AdminKey" | "Token" | "open";
  readonly parameters: { name: string; in: string; required?: boolean; schema: Json }[];
  /** JSON schemas, with their references resolved. */
  readonly body: Json | undefined;
  readonly responses: Record<string, Json | undefined>;
}

/** Every route that the server has. */
export async function operationsOf(server: TestServer): Promise<Operation[]> {
  const text = await (await fetch(`${server.url}/openapi.json`)).text();
  const { schemas } = JSON.parse(text).components;
  const { paths } = JSON.parse(text, (_key, value) => (value?.$ref ? schemas[value.$ref.split("/").at(-1)] : value));
  const schemaOf = (message: Json): Json => message?.content?.["application/json"]?.schema;
  return Object.entries<Json>(paths).flatMap(([path, methods]) =>
    Object.entries<Json>(methods).map(([method, { security, parameters = [], requestBody, responses }]) => ({
      route: `${method.toUpperCase()} ${path}`,
      access: (Object.keys(security[0] ?? {})[0] ?? "open") as Operation["access"],
      parameters,
      body: schemaOf(requestBody),
      responses: Object.fromEntries(Object.entries(responses).map(([status, one]) => [status, schemaOf(one)])),
    })),
  );
}
