import { addon, checked } from "./addon.ts";

const native = addon as { socketOutputQueue(fd: number): number };

/** Whether a Unix socket's peer has yet to read something that was written to it. */
export function hasUnreadOutput(fd: number): boolean {
  return checked(native.socketOutputQueue(fd), "ioctl") > 0;
}
