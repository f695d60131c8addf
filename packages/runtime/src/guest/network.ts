// The guest's side of its link. It is the same on every host, so a snapshot needs no change wherever it starts.
import { GATEWAY_ADDRESS, GUEST_ADDRESS, GUEST_PREFIX } from "../network/addresses.ts";
import { toNumber } from "../network/ranges.ts";
import { Batch } from "./batch.ts";
import type { Channel } from "./channel.ts";
import { ERRNO, O, O_SAFE, SYS } from "./linux.ts";

const INTERFACE = "eth0";
const AF_INET = 2;
const SOCK_DGRAM = 2;
const IOCTL = { SIOCADDRT: 0x890b, SIOCSIFFLAGS: 0x8914, SIOCSIFADDR: 0x8916, SIOCSIFNETMASK: 0x891c };
const IFF = { UP: 1, BROADCAST: 2, MULTICAST: 0x1000 };
const RTF = { UP: 1, GATEWAY: 2 };
const IFREQ = { bytes: 40, value: 16 };
const RTENTRY = { bytes: 120, destination: 8, gateway: 24, mask: 40, flags: 56 };
const RESOLV_CONF = "/etc/resolv.conf";

function socketAddress(address: number): Buffer {
  const bytes = Buffer.alloc(16);
  bytes.writeUInt16LE(AF_INET, 0);
  bytes.writeUInt32BE(address, 4);
  return bytes;
}

function interfaceRequest(value: Uint8Array): Buffer {
  const request = Buffer.alloc(IFREQ.bytes);
  request.write(INTERFACE);
  request.set(value, IFREQ.value);
  return request;
}

function defaultRoute(): Buffer {
  const route = Buffer.alloc(RTENTRY.bytes);
  route.set(socketAddress(0), RTENTRY.destination);
  route.set(socketAddress(toNumber(GATEWAY_ADDRESS)), RTENTRY.gateway);
  route.set(socketAddress(0), RTENTRY.mask);
  route.writeUInt16LE(RTF.UP | RTF.GATEWAY, RTENTRY.flags);
  return route;
}

function writeIfPossible(batch: Batch, path: string, flags: number, content: string): void {
  const fd = batch.call(SYS.open, [path, O_SAFE | O.WRONLY | flags, 0o644], { opens: "for-batch", tolerate: "any" });
  batch.call(SYS.write, [fd, content, content.length], { tolerate: "any" });
}

/** After every boot, and never after a restore. A kernel that has no driver for the interface runs without it. */
export function raiseNetwork(batch: Batch): void {
  const subject = "The sandbox's network interface";
  // The link carries no IPv6, and soliciting routers would wake an idle guest.
  writeIfPossible(batch, `/proc/sys/net/ipv6/conf/${INTERFACE}/disable_ipv6`, 0, "1");
  writeIfPossible(batch, "/proc/sys/net/ipv4/ping_group_range", 0, "0 2147483647");
  const fd = batch.call(SYS.socket, [AF_INET, SOCK_DGRAM | O.CLOEXEC, 0], { opens: "for-batch", subject });
  const address = interfaceRequest(socketAddress(toNumber(GUEST_ADDRESS)));
  const found = batch.call(SYS.ioctl, [fd, IOCTL.SIOCSIFADDR, address], { subject, tolerate: ERRNO.ENODEV });
  const flags = new Uint8Array(Uint16Array.of(IFF.UP | IFF.BROADCAST | IFF.MULTICAST).buffer);
  const steps = [
    [IOCTL.SIOCSIFNETMASK, interfaceRequest(socketAddress(2 ** 32 - 2 ** (32 - GUEST_PREFIX)))],
    [IOCTL.SIOCSIFFLAGS, interfaceRequest(flags)],
    [IOCTL.SIOCADDRT, defaultRoute()],
  ] as const;
  // The last argument means nothing to `ioctl`, but has the call skipped if there is no interface.
  for (const step of steps) batch.call(SYS.ioctl, [fd, ...step, found], { subject, tolerate: ERRNO.EEXIST });
}

/** Once for an image. It replaces what is there, often a link to a file of a service that does not run. */
export async function pointAtResolver(channel: Channel): Promise<void> {
  const batch = new Batch();
  batch.call(SYS.mkdir, ["/etc", 0o755], { tolerate: "any" });
  batch.call(SYS.unlink, [RESOLV_CONF], { tolerate: "any" });
  writeIfPossible(batch, RESOLV_CONF, O.CREAT | O.EXCL, `nameserver ${GATEWAY_ADDRESS}\noptions edns0\n`);
  await channel.run(batch);
}
