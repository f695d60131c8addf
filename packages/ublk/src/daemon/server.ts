import { once, setMaxListeners } from "node:events";
import { chmodSync, rmSync } from "node:fs";
import { createServer, type Socket } from "node:net";
import { codeOf } from "@varve/native/portable";
import type { Logger } from "pino";
import { readLines } from "../control/lines.ts";
import {
  MESSAGE_BYTES_MAX,
  type Method,
  type Params,
  PROTOCOL_VERSION,
  type Reply,
  type Result,
} from "../control/protocol.ts";
import { DeviceError, failureOf } from "../errors.ts";
import { envelopeSchema, isMethod, parse, parseParams } from "./requests.ts";

/** `gone` is aborted when the caller's connection ends. */
export type Handlers = {
  [M in Method]: (params: Params<M>, gone: AbortSignal) => Result<M> | Promise<Result<M>>;
};

/** Even a request that cannot be parsed gets its own reply, if it starts with its number. */
function guessCall(text: string): number | null {
  const match = /^\s*\{\s*"call"\s*:\s*(\d{1,15})\b/.exec(text);
  return match ? Number(match[1]) : null;
}

function parseJson(line: string): unknown {
  try {
    return JSON.parse(line);
  } catch {
    // The parser's message quotes the text, which may hold a password.
    throw new DeviceError("DEVICE_BAD_REQUEST", "A request must be one line of JSON.");
  }
}

/** The control socket. */
export class ControlServer {
  readonly #handlers: Handlers;
  readonly #log: Logger;
  readonly #sockets = new Set<Socket>();
  readonly #server = createServer((socket) => this.#accept(socket));

  constructor(handlers: Handlers, log: Logger) {
    this.#handlers = handlers;
    this.#log = log;
  }

  get clients(): number {
    return this.#sockets.size;
  }

  async listen(address: string): Promise<void> {
    rmSync(address, { force: true });
    await once(this.#server.listen(address), "listening");
    chmodSync(address, 0o600);
    this.#server.on("error", (error) => this.#log.error({ err: error }, "cannot accept a client"));
  }

  stopListening(): void {
    this.#server.close();
  }

  /** Tells the clients not to start another daemon when this one ends. */
  announceShutdown(): void {
    for (const socket of this.#sockets) this.#send(socket, { call: null, notice: "shutdown" });
  }

  #accept(socket: Socket): void {
    const gone = new AbortController();
    setMaxListeners(0, gone.signal);
    this.#sockets.add(socket);
    socket.on("error", () => {});
    socket.on("drain", () => socket.resume());
    socket.on("close", () => {
      this.#sockets.delete(socket);
      gone.abort();
    });
    const refuse = (start: string): void => {
      const error = { code: "DEVICE_LIMIT", message: `A request may hold at most ${MESSAGE_BYTES_MAX} bytes.` };
      this.#send(socket, { call: guessCall(start), error });
    };
    readLines(
      socket,
      async (line) => this.#send(socket, await this.#answer(line, gone.signal)),
      MESSAGE_BYTES_MAX,
      refuse,
    );
  }

  #send(socket: Socket, reply: Reply): void {
    // A client that reads no replies is not read from either.
    if (!socket.write(`${JSON.stringify(reply)}\n`)) socket.pause();
  }

  async #answer(line: string, gone: AbortSignal): Promise<Reply> {
    let call = guessCall(line);
    try {
      const request = parse(envelopeSchema, parseJson(line), "request");
      const { version, method, params } = request;
      call = request.call;
      if (version !== PROTOCOL_VERSION && method !== "hello" && method !== "exit") {
        throw new DeviceError("DEVICE_VERSION", `This daemon speaks protocol ${PROTOCOL_VERSION}, not ${version}.`);
      }
      if (!isMethod(method)) throw new DeviceError("DEVICE_BAD_REQUEST", `There is no method '${method}'.`);
      return { call, result: await this.#dispatch(method, params, gone) };
    } catch (error) {
      if (codeOf(error) === undefined && !gone.aborted) this.#log.error({ err: error }, "a request met a fault");
      return { call, error: failureOf(error) };
    }
  }

  #dispatch<M extends Method>(method: M, params: unknown, gone: AbortSignal): Result<M> | Promise<Result<M>> {
    return this.#handlers[method](parseParams(method, params), gone);
  }
}
