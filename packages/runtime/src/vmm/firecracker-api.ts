import { once } from "node:events";
import { type IncomingMessage, request } from "node:http";
import type { Socket } from "node:net";
import pLimit from "p-limit";
import { RuntimeError } from "../errors.ts";
import type { ApiRequest } from "./firecracker-requests.ts";

/** A load or a snapshot waits for its devices, and so for a registry's retries. */
const ANSWER_MS = 180_000;
const FAULT_CHARACTERS_MAX = 2000;

async function faultOf(response: IncomingMessage): Promise<string> {
  let text = "";
  for await (const piece of response.setEncoding("utf8")) {
    text += piece;
    if (text.length > FAULT_CHARACTERS_MAX) break;
  }
  const message = /"fault_message":\s*"(.*)"/.exec(text)?.[1] ?? text;
  return message.slice(0, FAULT_CHARACTERS_MAX).replace(/\p{Cc}/gu, " ");
}

/** A client of Firecracker's HTTP API. Requests are made one at a time, in order. */
export class FirecrackerApi {
  readonly #connect: () => Promise<Socket>;
  readonly #turn = pLimit(1);

  constructor(connect: () => Promise<Socket>) {
    this.#connect = connect;
  }

  /** Stops at the first that fails. */
  send(...requests: ApiRequest[]): Promise<void> {
    return this.#turn(async () => {
      for (const each of requests) await this.#send(each);
    });
  }

  async #send({ method, path, body, expectedFault }: ApiRequest): Promise<void> {
    using cleanup = new DisposableStack();
    const socket = cleanup.adopt(await this.#connect(), (socket) => void socket.destroy());
    const headers = { "content-type": "application/json" };
    const signal = AbortSignal.timeout(ANSWER_MS);
    let fault: string;
    try {
      const sent = request({ method, path, headers, signal, createConnection: () => socket }).on("error", () => {});
      const [response] = (await once(sent.end(JSON.stringify(body)), "response")) as [IncomingMessage];
      if (response.statusCode === 204) return;
      fault = await faultOf(response);
    } catch (cause) {
      const message = signal.aborted ? `Firecracker did not answer ${method} ${path}.` : "Firecracker has ended.";
      throw new RuntimeError("VM_FAILED", message, { cause });
    }
    if (expectedFault?.test(fault)) return;
    throw new RuntimeError("VM_FAILED", `Firecracker refused ${method} ${path}: ${fault}`);
  }
}
