// The kernel's table of connections. The numbers are those of linux/netfilter/nfnetlink_conntrack.h.
import type { NetworkNamespace } from "@varve/native";
import { attribute, attributesOf, bigEndian, FLAG, message, Netlink, nested, tolerating, u32 } from "./netlink.ts";

const CONNTRACK = 1;
const MESSAGE = { get: (CONNTRACK << 8) | 1, delete: (CONNTRACK << 8) | 2 };
const FLOW = { original: 1, zone: 18, filter: 25 };
const TUPLE = { addresses: 1, source: 1 };
const FILTER = { original: 1, bySource: 1 };
const AF_INET = 2;
/** Each may be answered with an error, for which the socket must have room. */
const DELETIONS_PER_WRITE = 100;

const inner = (bytes: Buffer | undefined, type: number): Buffer | undefined => bytes && attributesOf(bytes).get(type);

/** Removes the entries of the flows that came from an address. The kernel walks its whole table to find them. */
export async function forgetFlowsFrom(namespace: NetworkNamespace, address: number): Promise<void> {
  await using netlink = new Netlink(namespace, "netfilter");
  const source = bigEndian(address);
  const selection = [
    nested(FLOW.original, nested(TUPLE.addresses, attribute(TUPLE.source, source))),
    nested(FLOW.filter, attribute(FILTER.original, u32(FILTER.bySource))),
  ];
  const listed = await netlink.request("list flows", message(MESSAGE.get, FLAG.dump, u32(AF_INET), ...selection));
  const deletions = listed.flatMap((body) => {
    const flow = attributesOf(body.subarray(4));
    const [tuple, zone] = [flow.get(FLOW.original), flow.get(FLOW.zone)];
    // A kernel that does not know the filter lists every flow.
    if (!tuple || !inner(inner(tuple, TUPLE.addresses), TUPLE.source)?.equals(source)) return [];
    const parts = [nested(FLOW.original, tuple), ...(zone ? [attribute(FLOW.zone, zone)] : [])];
    return message(MESSAGE.delete, 0, u32(AF_INET), ...parts);
  });
  for (let at = 0; at < deletions.length; at += DELETIONS_PER_WRITE) {
    await tolerating(["ENOENT"], netlink.request("forget a flow", ...deletions.slice(at, at + DELETIONS_PER_WRITE)));
  }
}
