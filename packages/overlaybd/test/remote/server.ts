import { once } from "node:events";
import { createServer, type IncomingMessage, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { onTestFinished } from "vitest";
import { httpBlob, type RemoteBlob } from "../../src/remote/index.ts";

export interface Exchange {
  readonly request: IncomingMessage;
  readonly response: ServerResponse;
  /** Answers as a sound server would, or with only the first `length` bytes and then silence. */
  serve(length?: number): void;
}

/** An HTTP server of blobs, whose `handler` a test replaces to inject faults. */
export class BlobServer {
  readonly requests: { path: string; start: number; end: number }[] = [];
  handler = (exchange: Exchange): void => exchange.serve();
  ignoresRanges = false;
  url = "";
  readonly #blobs = new Map<string, Buffer>();

  static async start(): Promise<BlobServer> {
    const blobs = new BlobServer();
    const server = createServer((request, response) => blobs.#handle(request, response));
    await once(server.listen(0, "127.0.0.1"), "listening");
    onTestFinished(() => server.close().closeAllConnections());
    blobs.url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
    return blobs;
  }

  add(name: string, bytes: Buffer): RemoteBlob {
    this.#blobs.set(`/${name}`, bytes);
    return httpBlob(`${this.url}/${name}`, { size: bytes.length });
  }

  /** How many requests the work causes. */
  async count(work: () => Promise<unknown>): Promise<number> {
    const before = this.requests.length;
    await work();
    return this.requests.length - before;
  }

  #handle(request: IncomingMessage, response: ServerResponse): void {
    const path = request.url ?? "";
    const bytes = this.#blobs.get(path);
    const range = this.ignoresRanges ? null : /^bytes=(\d+)-(\d+)$/.exec(request.headers.range ?? "");
    const [start, end] = range ? [Number(range[1]), Number(range[2]) + 1] : [0, bytes?.length ?? 0];
    this.requests.push({ path, start, end });
    const serve = (length?: number): void => {
      if (!bytes) return void response.writeHead(404).end();
      if (range) response.setHeader("content-range", `bytes ${start}-${end - 1}/${bytes.length}`);
      response.writeHead(range ? 206 : 200, { "content-length": end - start });
      if (length === undefined || length >= end - start) response.end(bytes.subarray(start, end));
      else response.write(bytes.subarray(start, start + length));
    };
    this.handler({ request, response, serve });
  }
}
