import { execFile } from "node:child_process";
import { promisify } from "node:util";

/**
 * Gives what tells systemd that the service is ready, and elsewhere does nothing. Call it before any other process is
 * started: those must not inherit the socket.
 */
export function takeNotifier(): () => Promise<void> {
  const { NOTIFY_SOCKET, PATH } = process.env;
  delete process.env.NOTIFY_SOCKET;
  return async () => {
    // Node has no datagram sockets in the Unix domain.
    if (NOTIFY_SOCKET) await promisify(execFile)("systemd-notify", ["--ready"], { env: { NOTIFY_SOCKET, PATH } });
  };
}
