import { once } from "node:events";
import { createServer, request } from "node:http";
import type { AddressInfo } from "node:net";

/** Stands before Varve, and keeps from the controller the answers to requests that `withholds` picks. */
export async function startRelay(target: string, withholds: (route: string) => boolean) {
  const withheld: string[] = [];
  const server = createServer((incoming, outgoing) => {
    const { method, url = "", headers } = incoming;
    const onward = request(target + url, { method, headers }, (answer) => {
      answer.on("error", () => outgoing.destroy());
      if (withholds(`${method} ${url}`)) withheld.push(`${method} ${url}`);
      else answer.pipe(outgoing.writeHead(answer.statusCode ?? 502, answer.headers));
    });
    incoming.pipe(onward.on("error", () => outgoing.destroy()));
    outgoing.on("close", () => onward.destroy());
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  return { url, withheld, [Symbol.dispose]: () => server.close().closeAllConnections() };
}
