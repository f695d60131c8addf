import type { Socket } from "node:net";
import { DeviceError } from "../errors.ts";
import { readLines } from "./lines.ts";
import { MESSAGE_BYTES_MAX, type Method, type Params, PROTOCOL_VERSION, type Reply, type Result } from "./protocol.ts";

/** The connection ended before the reply came, so the call may or may not have taken effect. */
export class Disconnected extends Error {}

/** One connection to one daemon process. It keeps the event loop running only while a call waits. */
export class Session {
  /** Resolves when the connection has ended: with true if the daemon was shut down on purpose. */
  readonly ended: Promise<boolean>;
  readonly #socket: Socket;
  readonly #waiting = new Map<number | null, PromiseWithResolvers<unknown>>();
  #calls = 0;

  constructor(socket: Socket) {
    this.#socket = socket.unref();
    let shutDown = false;
    readLines(socket, (line) => {
      const reply: Reply = JSON.parse(line);
      shutDown ||= reply.notice === "shutdown";
      const waiter = this.#waiting.get(reply.call);
      if (this.#waiting.delete(reply.call) && this.#waiting.size === 0) socket.unref();
      if (reply.error) waiter?.reject(new DeviceError(reply.error.code, reply.error.message));
      else waiter?.resolve(reply.result);
    });
    // The close that follows an error says all that a caller needs.
    socket.on("error", () => {});
    this.ended = new Promise((resolve) => {
      socket.on("close", () => {
        resolve(shutDown);
        for (const waiter of this.#waiting.values()) waiter.reject(new Disconnected());
      });
    });
  }

  async call<M extends Method>(method: M, params: Params<M>): Promise<Result<M>> {
    if (this.#socket.destroyed) {
      // Only then does the link know to connect again.
      await this.ended;
      throw new Disconnected();
    }
    const call = ++this.#calls;
    const message = Buffer.from(`${JSON.stringify({ call, version: PROTOCOL_VERSION, method, params })}\n`);
    if (message.length > MESSAGE_BYTES_MAX) {
      throw new DeviceError("DEVICE_LIMIT", `A request may hold ${MESSAGE_BYTES_MAX} bytes, not ${message.length}.`);
    }
    const waiter = Promise.withResolvers<unknown>();
    this.#waiting.set(call, waiter);
    this.#socket.ref().write(message);
    return (await waiter.promise) as Result<M>;
  }

  /** Makes a call that ends the daemon, and waits for that. */
  async finish(method: "exit" | "shutdown"): Promise<void> {
    await this.call(method, {});
    this.#socket.ref();
    await this.ended;
  }

  async close(): Promise<void> {
    this.#socket.ref().destroy();
    await this.ended;
  }
}
