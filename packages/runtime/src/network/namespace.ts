import { statfs } from "node:fs/promises";
import { NetworkNamespace } from "@varve/native";
import { GUEST_MAC, TAP_NAME } from "../vmm/vmm.ts";
import { GATEWAY_ADDRESS, GATEWAY_MAC, GUEST_ADDRESS, GUEST_PREFIX } from "./addresses.ts";
import { tolerating } from "./netlink.ts";
import { toNumber } from "./ranges.ts";
import { Routing } from "./routing.ts";

const NSFS_MAGIC = 0x6e736673;
const ARP_FROM_OWN_SUBNET_ONLY = 2;

/** Makes a namespace that holds the guest's gateway on a tap, and leads nowhere. */
export async function createGuestNamespace(path: string): Promise<NetworkNamespace> {
  await using undo = new AsyncDisposableStack();
  const namespace = undo.adopt(await NetworkNamespace.create(path), (made) => made.remove());
  await tolerating(["ENOENT"], namespace.configure("ipv6/conf/default/disable_ipv6", 1));
  // Only a router says at once that a destination is out of reach. Otherwise the guest waits for a timeout.
  await namespace.configure("ipv4/ip_forward", 1);
  await namespace.configure("ipv4/icmp_ratemask", 0);
  // Each sender that is answered takes an entry of the table of neighbours, which all namespaces share with the host.
  await namespace.configure("ipv4/conf/all/arp_ignore", ARP_FROM_OWN_SUBNET_ONLY);
  await namespace.addTap(TAP_NAME);
  await using routing = new Routing(namespace);
  await routing.raise(
    TAP_NAME,
    { address: toNumber(GATEWAY_ADDRESS), prefix: GUEST_PREFIX, mac: GATEWAY_MAC },
    { address: toNumber(GUEST_ADDRESS), mac: GUEST_MAC },
  );
  undo.move();
  return namespace;
}

/** After a restart of the host, only the empty file is left. */
export async function isGuestNamespace({ path }: NetworkNamespace): Promise<boolean> {
  return (await statfs(path)).type === NSFS_MAGIC;
}
