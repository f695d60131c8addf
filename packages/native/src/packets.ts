import { join } from "node:path";
import { addon, checked, systemError } from "./addon.ts";
import { closeDescriptor } from "./files.ts";

const native = addon as {
  packetConnect(path: string): number;
  packetSend(socket: number, text: string, fd: number): number;
  packetReceive(socket: number, received: Int32Array): string | number;
};

/** The program that holds descriptors for a process that may die. `c/keeper/keeper.c` gives its protocol. */
export const KEEPER_PROGRAM = join(import.meta.dirname, "..", "build", "varve-keeper");

/** A blocking `SOCK_SEQPACKET` connection. A packet is up to 95 characters of ASCII, and perhaps a descriptor. */
export class PacketSocket implements Disposable {
  readonly fd: number;

  constructor(path: string) {
    this.fd = checked(native.packetConnect(path), "connect");
  }

  send(text: string, fd = -1): void {
    checked(native.packetSend(this.fd, text, fd), "sendmsg");
  }

  receive(): { text: string; fd: number | undefined } {
    const received = new Int32Array(1);
    const text = native.packetReceive(this.fd, received);
    if (typeof text === "number") throw systemError(text, "recvmsg");
    return { text, fd: received[0] === -1 ? undefined : received[0] };
  }

  [Symbol.dispose](): void {
    closeDescriptor(this.fd);
  }
}
