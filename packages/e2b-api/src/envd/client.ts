// A client of one sandbox's envd, for the command line.
import { type ClientRequest, Agent as HttpAgent, request as httpRequest, type IncomingMessage } from "node:http";
import { Agent as HttpsAgent, request as httpsRequest } from "node:https";
import type { Duplex, Readable } from "node:stream";
import { text } from "node:stream/consumers";
import { type Client, Code, ConnectError, createClient } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-node";
import { Filesystem } from "./gen/filesystem_pb.ts";
import { Process } from "./gen/process_pb.ts";
import { Tree } from "./gen/tree_pb.ts";
import { ACCESS_TOKEN_HEADER, ENVD_PORT, ID_HEADERS, PORT_HEADERS, TUNNEL_PROTOCOL } from "./wire.ts";

export { Code, ConnectError } from "@connectrpc/connect";
export { exitCodeOf } from "./exit-status.ts";
export { FileType } from "./gen/filesystem_pb.ts";
export { type EventResponse, Signal } from "./gen/process_pb.ts";
export { NodeKind } from "./gen/tree_pb.ts";

export interface EnvdAddress {
  readonly url: URL;
  /** The certificates that a server with TLS is checked against, in place of Node's. */
  readonly ca?: string[];
  readonly sandboxId: string;
  readonly accessToken?: string;
  /** With none, the sandbox's default. */
  readonly user?: string;
}

/** Whatever the server refuses, and a server that cannot be reached, is a `ConnectError`. */
export class EnvdClient implements Disposable {
  readonly processes: Client<typeof Process>;
  readonly filesystem: Client<typeof Filesystem>;
  readonly tree: Client<typeof Tree>;
  readonly #address: EnvdAddress;
  readonly #agent: HttpAgent;
  readonly #headers: Record<string, string>;

  constructor(address: EnvdAddress) {
    const { url, ca, sandboxId, accessToken, user } = address;
    this.#address = address;
    this.#agent =
      url.protocol === "https:" ? new HttpsAgent({ keepAlive: true, ca }) : new HttpAgent({ keepAlive: true });
    this.#headers = {
      [ID_HEADERS[0]]: sandboxId,
      [PORT_HEADERS[0]]: `${ENVD_PORT}`,
      ...(accessToken && { [ACCESS_TOKEN_HEADER]: accessToken }),
      ...(user && { authorization: `Basic ${Buffer.from(`${user}:`).toString("base64")}` }),
    };
    const transport = createConnectTransport({
      baseUrl: url.href,
      httpVersion: "1.1",
      acceptCompression: [],
      nodeOptions: { agent: this.#agent },
      interceptors: [
        (next) => (request) => {
          for (const [name, value] of Object.entries(this.#headers)) request.header.set(name, value);
          return next(request);
        },
      ],
    });
    this.processes = createClient(Process, transport);
    this.filesystem = createClient(Filesystem, transport);
    this.tree = createClient(Tree, transport);
  }

  /** Throws `FailedPrecondition` if the sandbox is not running, and `Unavailable` if the server is not. */
  async checkHealth(): Promise<void> {
    (await replyTo(this.#request("GET", "/health").end())).resume();
  }

  async upload(path: string, content: Readable): Promise<void> {
    const request = this.#request("POST", this.#filesPath(path), { "content-type": "application/octet-stream" });
    try {
      const reply = replyTo(request);
      const unreadable = new Promise<never>((_, reject) => content.once("error", reject));
      content.pipe(request);
      await text(await Promise.race([reply, unreadable]));
    } catch (error) {
      request.destroy();
      throw error;
    } finally {
      content.destroy();
    }
  }

  download(path: string): Promise<Readable> {
    return replyTo(this.#request("GET", this.#filesPath(path)).end());
  }

  /** A connection to a port on the guest's loopback. */
  async openTunnel(port: number): Promise<Duplex> {
    const request = this.#request("GET", `/tcp/${port}`, { connection: "upgrade", upgrade: TUNNEL_PROTOCOL }).end();
    return new Promise((resolve, reject) => {
      request.on("upgrade", (_reply, socket, head) => {
        if (head.length > 0) socket.unshift(head);
        socket.allowHalfOpen = true;
        resolve(socket);
      });
      replyTo(request).then(() => reject(new ConnectError("The server opened no tunnel.", Code.Unimplemented)), reject);
    });
  }

  [Symbol.dispose](): void {
    this.#agent.destroy();
  }

  #filesPath(path: string): string {
    const { user } = this.#address;
    return `/files?${new URLSearchParams({ path, ...(user && { username: user }) })}`;
  }

  #request(method: string, path: string, headers: Record<string, string> = {}): ClientRequest {
    const { url } = this.#address;
    return (url.protocol === "https:" ? httpsRequest : httpRequest)(url, {
      method,
      path: url.pathname.replace(/\/$/, "") + path,
      headers: { ...this.#headers, ...headers },
      agent: this.#agent,
    });
  }
}

async function replyTo(request: ClientRequest): Promise<IncomingMessage> {
  const reply = await new Promise<IncomingMessage>((resolve, reject) => {
    request.on("response", resolve).on("error", (error) => reject(ConnectError.from(error, Code.Unavailable)));
  });
  const { statusCode = 0 } = reply;
  if (statusCode < 300) return reply;
  const message = await text(reply)
    .then((body) => JSON.parse(body).message)
    .catch(() => undefined);
  // Only Varve explains itself. Anything else is a proxy in front of a server that is away.
  if (typeof message !== "string") throw new ConnectError(`The server answered ${statusCode}.`, Code.Unavailable);
  throw new ConnectError(message, statusCode === 503 ? Code.Unavailable : Code.FailedPrecondition);
}
