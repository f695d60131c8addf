import { spawn } from "node:child_process";
import { once } from "node:events";
import { setTimeout } from "node:timers/promises";
import { closeDescriptor, KEEPER_PROGRAM, PacketSocket, ReadableWatch } from "@varve/native";
import { codeOf } from "@varve/native/portable";
import type { Logger } from "pino";
import { socketAddress } from "../control/protocol.ts";

/** The number stands for the keeper's protocol, and for the layout of the arenas that it holds. */
const SOCKET_NAME = "keeper-1.sock";
const RESTART_DELAY_MS = 1000;

/**
 * Named descriptors that a small process holds too, so that they outlive the daemon. If that process dies, another is
 * started and given them.
 */
export class Keeper implements Disposable {
  readonly #directory: string;
  readonly #address: string;
  readonly #log: Logger;
  readonly #kept = new Map<string, number>();
  #connection: { readonly socket: PacketSocket; readonly watch: ReadableWatch } | undefined;

  private constructor(directory: string, directoryFd: number, log: Logger) {
    this.#directory = directory;
    this.#address = socketAddress(directoryFd, SOCKET_NAME);
    this.#log = log;
  }

  /** Gets what earlier daemons left. */
  static async open(directory: string, directoryFd: number, log: Logger): Promise<Keeper> {
    const keeper = new Keeper(directory, directoryFd, log);
    try {
      keeper.#inherit(new PacketSocket(keeper.#address));
    } catch (error) {
      if (!["ENOENT", "ECONNREFUSED", "ECONNRESET", "EPIPE"].includes(codeOf(error) ?? "")) throw error;
      await keeper.#startProcess();
    }
    return keeper;
  }

  names(): string[] {
    return [...this.#kept.keys()];
  }

  get(name: string): number | undefined {
    return this.#kept.get(name);
  }

  /** Takes ownership of the descriptor, and gives it back for use. */
  keep(name: string, fd: number): number {
    this.#kept.set(name, fd);
    this.#send(`+${name}`, fd);
    return fd;
  }

  /** Closes the descriptor in both processes. */
  drop(name: string): void {
    const fd = this.#kept.get(name);
    if (fd === undefined) return;
    this.#kept.delete(name);
    this.#send(`-${name}`);
    closeDescriptor(fd);
  }

  /** Drops everything, upon which the process ends. */
  [Symbol.dispose](): void {
    for (const name of this.names()) this.drop(name);
    this.#disconnect();
  }

  #inherit(socket: PacketSocket): void {
    socket.send("?");
    for (let packet = socket.receive(); packet.text !== "."; packet = socket.receive()) {
      if (packet.fd !== undefined) this.#kept.set(packet.text.slice(1), packet.fd);
    }
    this.#adopt(socket);
  }

  async #startProcess(): Promise<void> {
    const child = spawn(KEEPER_PROGRAM, [SOCKET_NAME], {
      cwd: this.#directory,
      detached: true,
      stdio: ["ignore", "pipe", "inherit"],
    });
    await Promise.all([once(child, "spawn"), once(child.stdout.resume(), "close")]);
    const socket = new PacketSocket(this.#address);
    this.#adopt(socket);
    for (const [name, fd] of this.#kept) this.#send(`+${name}`, fd);
  }

  #adopt(socket: PacketSocket): void {
    // The keeper says nothing unasked, so anything to read is its end.
    this.#connection = { socket, watch: new ReadableWatch(socket.fd, () => this.#replace()) };
  }

  #send(text: string, fd?: number): void {
    try {
      this.#connection?.socket.send(text, fd);
    } catch (error) {
      // The watch replaces a dead keeper, and the new one is given everything.
      if (codeOf(error) !== "EPIPE" && codeOf(error) !== "ECONNRESET") throw error;
    }
  }

  #disconnect(): void {
    this.#connection?.watch[Symbol.dispose]();
    this.#connection?.socket[Symbol.dispose]();
    this.#connection = undefined;
  }

  async #replace(): Promise<void> {
    this.#log.warn("the keeper died");
    this.#disconnect();
    while (this.#connection === undefined) {
      await this.#startProcess().catch((error) => {
        this.#log.error({ err: error }, "cannot start a keeper");
        return setTimeout(RESTART_DELAY_MS);
      });
    }
  }
}
