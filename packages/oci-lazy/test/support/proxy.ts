import { once } from "node:events";
import { createServer, type IncomingMessage, type RequestListener, request, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { onTestFinished } from "vitest";

/** Serves HTTP on loopback until the test ends, and gives `HOST:PORT`. */
export async function serve(listener: RequestListener): Promise<string> {
  const server = createServer(listener);
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => server.close().closeAllConnections());
  return `127.0.0.1:${(server.address() as AddressInfo).port}`;
}

export interface Exchange {
  readonly request: IncomingMessage;
  readonly response: ServerResponse;
  /** Forwards the request. `tamper` may change the body in place, or give a shorter one to cut the connection. */
  pass(tamper?: (body: Buffer) => Buffer): void;
}

/** Stands before a registry. A test replaces `handler` to inject faults. */
export class FaultyProxy {
  host = "";
  bytes = 0;
  /** Such as `GET /v2/app/manifests/latest`. */
  readonly log: string[] = [];
  readonly authorizations = new Set<string>();
  handler = (exchange: Exchange): void => exchange.pass();

  static async start(target: string): Promise<FaultyProxy> {
    const proxy = new FaultyProxy();
    proxy.host = await serve((incoming, response) => {
      proxy.log.push(`${incoming.method} ${incoming.url}`);
      if (incoming.headers.authorization) proxy.authorizations.add(incoming.headers.authorization);
      const pass: Exchange["pass"] = (tamper = (body) => body) => {
        const { method, headers, url } = incoming;
        const outgoing = request(`http://${target}${url}`, { method, headers }, async (answer) => {
          const whole = Buffer.concat(await answer.toArray().catch(() => []));
          const body = tamper(whole);
          proxy.bytes += body.length;
          response.writeHead(answer.statusCode ?? 502, answer.headers);
          if (body.length < whole.length) response.write(body, () => response.destroy());
          else response.end(body);
        });
        incoming.pipe(outgoing.on("error", () => response.destroy()));
      };
      proxy.handler({ request: incoming, response, pass });
    });
    return proxy;
  }

  count(pattern: RegExp): number {
    return this.log.filter((line) => pattern.test(line)).length;
  }
}
