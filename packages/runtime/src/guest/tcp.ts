import type { Duplex } from "node:stream";
import { codeOf } from "@varve/native/portable";
import { Batch } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { systemError } from "./errors.ts";
import { ERRNO, O, SYS } from "./linux.ts";
import { words } from "./protocol.ts";
import { GuestStream } from "./stream.ts";

const AF = { INET: 2, INET6: 10 };
const SOCK_STREAM = 1;
const IPPROTO_TCP = 6;
const TCP_NODELAY = 1;

export interface ConnectTcpOptions {
  /**
   * Does not wait for a port that was open last time, so that the first bytes reach the guest with the connection. A
   * refusal is then the stream's error, and IPv6 has not been tried.
   */
  readonly hopeful?: boolean;
}

interface Attempt {
  readonly stream: Duplex;
  readonly connected: Promise<Duplex>;
}

function loopback(family: number, port: number): Buffer {
  const address = Buffer.alloc(family === AF.INET ? 16 : 28);
  address.writeUInt16LE(family, 0);
  address.writeUInt16BE(port, 2);
  if (family === AF.INET) address.set([127, 0, 0, 1], 4);
  else address[23] = 1;
  return address;
}

function connectOver(channel: Channel, family: number, port: number): Attempt {
  const subject = `Port ${port} of the sandbox`;
  const stream = new GuestStream(channel, { subject });
  const address = loopback(family, port);
  const batch = new Batch();
  const fd = batch.call(SYS.socket, [family, SOCK_STREAM | O.NONBLOCK | O.CLOEXEC, 0], { opens: "for-batch", subject });
  batch.call(SYS.setsockopt, [fd, IPPROTO_TCP, TCP_NODELAY, words(1), 4]);
  // On loopback the handshake is over by the second call, unless the listener's queue is full.
  batch.call(SYS.connect, [fd, address, address.length], { subject, tolerate: ERRNO.EINPROGRESS });
  batch.call(SYS.connect, [fd, address, address.length], { subject, tolerate: ERRNO.EALREADY });
  stream.attach(batch, fd);
  const connected = channel.run(batch, { inOrder: true }).then(() => stream);
  connected.catch((error) => stream.destroy(error));
  return { stream, connected };
}

/** Connections to the guest's loopback. */
export class Ports {
  readonly #channel: Channel;
  /** Those that took their last connection over IPv4. */
  readonly #open = new Set<number>();

  constructor(channel: Channel) {
    this.#channel = channel;
  }

  /** Tries IPv6 second, since a server that listens on `localhost` may have taken only that. */
  async connect(port: number, { hopeful = false }: ConnectTcpOptions = {}): Promise<Duplex> {
    const { stream, connected } = connectOver(this.#channel, AF.INET, port);
    connected.then(
      () => this.#open.add(port),
      () => this.#open.delete(port),
    );
    try {
      return hopeful && this.#open.has(port) ? stream : await connected;
    } catch (error) {
      if (codeOf(error) !== "ECONNREFUSED") throw error;
    }
    try {
      return await connectOver(this.#channel, AF.INET6, port).connected;
    } catch (error) {
      if (codeOf(error)?.startsWith("GUEST_")) throw error;
      throw systemError(ERRNO.ECONNREFUSED, `Port ${port} of the sandbox`);
    }
  }
}
