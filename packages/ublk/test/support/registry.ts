import { hash } from "node:crypto";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import type { LayerLocation } from "@varve/oci-lazy";

/** Serves one layer's ranges on loopback, and can hold its answers back. */
export class StallingRegistry implements AsyncDisposable {
  sentBytes = 0;
  readonly #held: (() => void)[] = [];
  #stalled = false;
  #blob = Buffer.alloc(0);
  readonly #server = createServer((request, response) => {
    const range = /bytes=(\d+)-(\d+)/.exec(request.headers.range ?? "");
    const answer = (): void => {
      if (!range) return void response.end("{}");
      const body = this.#blob.subarray(Number(range[1]), Number(range[2]) + 1);
      const contentRange = `bytes ${range[1]}-${Number(range[1]) + body.length - 1}/${this.#blob.length}`;
      this.sentBytes += body.length;
      response.writeHead(206, { "content-range": contentRange, "content-length": body.length }).end(body);
    };
    if (this.#stalled) this.#held.push(answer);
    else answer();
  });

  get heldRequests(): number {
    return this.#held.length;
  }

  async serve(path: string): Promise<LayerLocation> {
    this.#blob = await readFile(path);
    await once(this.#server.listen(0, "127.0.0.1"), "listening");
    const registry = `127.0.0.1:${(this.#server.address() as AddressInfo).port}`;
    const digest = `sha256:${hash("sha256", this.#blob)}`;
    return { type: "registry", registry, repository: "test/layer", digest, size: this.#blob.length };
  }

  stall(): void {
    this.#stalled = true;
  }

  resume(): void {
    this.#stalled = false;
    for (const answer of this.#held.splice(0)) answer();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.resume();
    this.#server.closeAllConnections();
    await new Promise((resolve) => this.#server.close(resolve));
  }
}
