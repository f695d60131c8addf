import { spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { NetworkNamespace } from "@varve/native";
import { GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_PREFIX } from "../../packages/runtime/src/network/addresses.ts";
import { TAP_NAME } from "../../packages/runtime/src/vmm/vmm.ts";
import { entering, OUTSIDE, shell, TestNetwork } from "../../test/support/network.ts";
import type { Row } from "../row.ts";
import { startBareVm } from "../sandbox/bare-vm.ts";
import { Rig } from "../sandbox/rig.ts";

const PORT = 5001;

/**
 * Sends for a time, waits until the sink has read it all, and prints MiB/s. A shorter transfer comes first, since starting
 * a program pushes the guest's network code out of an emulator's cache, and the two sides start it in different ways.
 */
const sender = (seconds: number): string => `
import socket, time
block = bytes(1 << 20)
def measure(seconds):
    peer, sent = socket.create_connection(("${OUTSIDE.public}", ${PORT})), 0
    start = time.monotonic()
    while time.monotonic() - start < seconds:
        peer.sendall(block)
        sent += 1
    peer.shutdown(socket.SHUT_WR)
    assert int(peer.recv(99)) == sent << 20
    return sent / (time.monotonic() - start)
measure(${seconds / 4})
print(measure(${seconds}))`;

/** It counts bytes without copying them, so that it is never what limits both sides. */
const SINK = `
import socket
listener, room = socket.create_server(("", ${PORT})), bytearray(1 << 20)
print(flush=True)
while True:
    with listener.accept()[0] as peer:
        total = 0
        while count := peer.recv_into(room, len(room), socket.MSG_TRUNC): total += count
        peer.sendall(b"%d" % total)`;

async function startSink(namespace: NetworkNamespace, cleanup: AsyncDisposableStack): Promise<void> {
  const [program, ...args] = entering(namespace);
  const sink = cleanup.use(spawn(program, [...args, "python3", "-Sc", SINK], { stdio: ["ignore", "pipe", "inherit"] }));
  await once(sink.stdout, "readable");
}

export const rows: Row[] = [
  {
    id: "network",
    unit: "MiB/s",
    rounds: 11,
    async prepare(context) {
      const { cleanup, directory, small } = context;
      const network = cleanup.use(await TestNetwork.start());
      const rig = await Rig.start(context, await network.serverOptions());
      const sandbox = await rig.create();
      await startSink(network.outside, cleanup);

      // The baseline's sink is on the tap itself: no routing, veth, rule or NAT lies between.
      const plain = cleanup.adopt(await NetworkNamespace.create(join(directory, "tap")), (made) => made.remove());
      await plain.addTap(TAP_NAME);
      await shell(
        plain,
        `ip link set ${TAP_NAME} address ${GATEWAY_MAC} up
        ip address add ${GATEWAY_ADDRESS}/${GUEST_PREFIX} dev ${TAP_NAME}
        ip address add ${OUTSIDE.public} dev ${TAP_NAME}`,
      );
      await startSink(plain, cleanup);
      const { guest } = cleanup.use(await startBareVm(await rig.plainBase(), plain.path));

      const script = sender(small ? 0.05 : 2);
      const value = async (): Promise<number> =>
        Number((await sandbox.commands.run(`python3 -Sc '${script}'`, { timeoutMs: 0 })).stdout);
      const baseline = async (): Promise<number> => {
        const { exitCode, stdout, stderr } = await guest.run(["/usr/bin/python3", "-Sc", script]);
        if (exitCode !== 0) throw new Error(stderr);
        return Number(stdout);
      };
      // Under emulation the first round translates the code.
      if (!small) for (const side of [value, baseline]) await side();
      return { value, baseline };
    },
  },
];
