// QEMU serves a virtio-serial port even while the guest is stopped. Each transfer changes both the guest's memory and
// the device's state, so one in the middle of a capture would leave the two at odds.
import type { Socket } from "node:net";
import { setImmediate, setTimeout } from "node:timers/promises";
import { hasUnreadOutput } from "@varve/native";

/** An agent always reads its port. A guest that does not has no buffers left for QEMU to fill. */
const DRAIN_MS_MAX = 5000;

function isSending(socket: Socket): boolean {
  const handle = (socket as { _handle?: { fd: number; writeQueueSize: number } | null })._handle;
  return Boolean(handle && (handle.writeQueueSize > 0 || hasUnreadOutput(handle.fd)));
}

/** Holds back writes until the result is disposed of, and waits for QEMU to take those that were made. */
export async function holdWrites(socket: Socket): Promise<Disposable> {
  socket.cork();
  for (const startedAt = Date.now(); isSending(socket) && Date.now() - startedAt < DRAIN_MS_MAX; ) await setTimeout(1);
  return { [Symbol.dispose]: () => socket.uncork() };
}

/** Repeats a round trip through QEMU's main loop until one passes in which it sends nothing that the guest had queued. */
export async function untilSilent(socket: Socket | undefined, roundTrip: () => Promise<unknown>): Promise<void> {
  let bytesRead: number | undefined;
  do {
    bytesRead = socket?.bytesRead;
    await roundTrip();
    await setImmediate();
  } while (socket?.bytesRead !== bytesRead);
}
