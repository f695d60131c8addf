// The rules in a guest's namespace. They are the same for every guest: a policy is only the content of their sets.
import { randomInt } from "node:crypto";
import type { NetworkNamespace } from "@varve/native";
import { TAP_NAME } from "../vmm/vmm.ts";
import { GATEWAY_ADDRESS, GUEST_ADDRESS } from "./addresses.ts";
import { attribute, bigEndian, FLAG, message, Netlink, nested, text, u32 } from "./netlink.ts";
import { type Range, toText } from "./ranges.ts";

export const UPLINK_NAME = "veth0";
const TABLE = "varve";
/** Each flow also takes an entry of the host's connection table, which all guests share, and keeps it for minutes after it ends. */
const FLOWS = { max: 8192, perSecond: 500, burst: 5000 };
/** The kernel walks a whole list of flows to add one, so they are dealt out over several. */
const FLOW_LISTS = 16;
const DNS_PACKETS = { perSecond: 1000, burst: 2000 };

/** A guest learns at once that it was refused. */
export const REFUSE_CHAIN = `chain refuse {
    meta l4proto tcp reject with tcp reset
    reject with icmpx type admin-prohibited
  }`;

/** Commands that leave a table with only this content, whether or not it was there. */
export const replacing = (table: string, content: string): string =>
  `add table inet ${table}\ndelete table inet ${table}\ntable inet ${table} {${content}}`;

const countingIn = (list: number): string => `meta mark ${list} ct count over ${FLOWS.max / FLOW_LISTS} goto refuse`;

// Every packet is judged, in both directions, by where its flow was first sent, so a new policy cuts old flows too. A flow
// to a resolved address is marked with the policy's epoch, and outlasts the address's place in `resolved`.
const content = (hostAddress: number): string => `
  set reachable { type ipv4_addr; flags interval; }
  set resolvers { type ipv4_addr; }
  set epoch { type mark; }
  map resolved { type ipv4_addr : mark; }
  ${REFUSE_CHAIN}
  chain admit {
    limit rate over ${FLOWS.perSecond}/second burst ${FLOWS.burst} packets drop
    meta mark set numgen inc mod ${FLOW_LISTS}
    ${Array.from({ length: FLOW_LISTS }, (_, list) => countingIn(list)).join("\n    ")}
  }
  chain pass {
    ct status & confirmed == 0 jump admit comment "Only the first packet. A flow stays new until it is answered"
    accept
  }
  chain forward {
    type filter hook forward priority filter; policy drop;
    meta nfproto != ipv4 drop
    iifname "${TAP_NAME}" ip saddr != ${GUEST_ADDRESS} drop
    ct state invalid drop
    ct status dnat accept
    ct original ip daddr @reachable goto pass
    ct mark @epoch goto pass
    ct mark set ct original ip daddr map @resolved goto pass
    iifname "${TAP_NAME}" goto refuse
  }
  chain input {
    type filter hook input priority filter; policy drop;
    iifname != "${TAP_NAME}" ct state established,related accept
    iifname "${TAP_NAME}" ip saddr ${GUEST_ADDRESS} ip daddr ${GATEWAY_ADDRESS} goto gateway
    iifname "${TAP_NAME}" ip saddr ${GUEST_ADDRESS} goto refuse
  }
  chain gateway {
    meta l4proto { tcp, udp } th dport 53 limit rate over ${DNS_PACKETS.perSecond}/second burst ${DNS_PACKETS.burst} packets drop
    udp dport 53 accept
    goto pass
  }
  chain output {
    type filter hook output priority filter; policy drop;
    icmp type destination-unreachable icmp code port-unreachable drop comment "While the server restarts, guests ask for names again"
    oifname "${TAP_NAME}" accept
    meta skuid 0 accept comment "A VMM is not root"
  }
  chain arriving {
    type nat hook prerouting priority dstnat;
    iifname "${UPLINK_NAME}" ip saddr ${toText(hostAddress)} dnat ip to ${GUEST_ADDRESS}
    iifname "${TAP_NAME}" ip daddr @resolvers meta l4proto { tcp, udp } th dport 53 dnat ip to ${GATEWAY_ADDRESS}
  }
  chain leaving {
    type nat hook postrouting priority srcnat;
    oifname "${UPLINK_NAME}" snat ip to ${toText(hostAddress + 1)}
  }
`;

/** Leaves the link closed. Replacing rules waits for the kernel to free the old ones, so a new namespace is spared that. */
export async function loadFilter(namespace: NetworkNamespace, hostAddress: number, isNew: boolean): Promise<void> {
  await namespace.nftables(
    isNew ? `table inet ${TABLE} {${content(hostAddress)}}` : replacing(TABLE, content(hostAddress)),
  );
}

// The numbers are those of linux/netfilter/nf_tables.h.
const NFTABLES = 10;
const MESSAGE = { begin: 16, end: 17, add: (NFTABLES << 8) | 12, delete: (NFTABLES << 8) | 14 };
const LIST = { table: 1, set: 2, elements: 3, element: 1 };
const ELEMENT = { key: 1, data: 2, flags: 3, value: 1, endsInterval: 1 };
const FAMILY_INET = 1;
/** An attribute holds at most 64 KiB. */
const ELEMENTS_PER_MESSAGE = 1000;

const valued = (type: number, value: Buffer): Buffer => nested(type, attribute(ELEMENT.value, value));
const element = (key: Buffer, ...rest: Buffer[]): Buffer => nested(LIST.element, valued(ELEMENT.key, key), ...rest);
const single = (address: number): Buffer => element(bigEndian(address));
const interval = ({ first, last }: Range): Buffer[] => [
  single(first),
  element(bigEndian(last + 1), attribute(ELEMENT.flags, bigEndian(ELEMENT.endsInterval))),
];

function about(type: number, set: string, ...rest: Buffer[]): Buffer {
  const names = [attribute(LIST.table, text(TABLE)), attribute(LIST.set, text(set))];
  return message(type, type === MESSAGE.add ? FLAG.create : 0, u32(FAMILY_INET), ...names, ...rest);
}

function change(type: number, set: string, elements: readonly Buffer[]): Buffer[] {
  return Array.from({ length: Math.ceil(elements.length / ELEMENTS_PER_MESSAGE) }, (_, index) => {
    const some = elements.slice(index * ELEMENTS_PER_MESSAGE, (index + 1) * ELEMENTS_PER_MESSAGE);
    return about(type, set, nested(LIST.elements, ...some));
  });
}

const refill = (set: string, elements: readonly Buffer[]): Buffer[] => [
  about(MESSAGE.delete, set),
  ...change(MESSAGE.add, set, elements),
];

export interface FilterContent {
  readonly reachable: readonly Range[];
  /** Name servers whose port 53 the gateway answers. */
  readonly resolvers: ReadonlySet<number>;
  readonly resolved: ReadonlySet<number>;
}

/** Changes the sets. Each change is one write to the kernel, and takes effect whole or not at all. */
export class Filter implements AsyncDisposable {
  readonly #netlink: Netlink;
  #epoch = randomInt(1, 2 ** 31);
  #resolved: ReadonlySet<number> = new Set();

  constructor(namespace: NetworkNamespace) {
    this.#netlink = new Netlink(namespace, "netfilter");
  }

  replace({ reachable, resolvers, resolved }: FilterContent): void {
    const epoch = this.#epoch + 1;
    this.#commit([
      ...refill("reachable", reachable.flatMap(interval)),
      ...refill("resolvers", [...resolvers].map(single)),
      ...refill("epoch", [element(u32(epoch))]),
      ...refill("resolved", marked(resolved, epoch)),
    ]);
    this.#epoch = epoch;
    this.#resolved = resolved;
  }

  setResolved(resolved: ReadonlySet<number>): void {
    const changes = [
      ...change(MESSAGE.delete, "resolved", [...this.#resolved.difference(resolved)].map(single)),
      ...change(MESSAGE.add, "resolved", marked(resolved.difference(this.#resolved), this.#epoch)),
    ];
    if (changes.length > 0) this.#commit(changes);
    this.#resolved = resolved;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#netlink[Symbol.asyncDispose]();
  }

  #commit(changes: readonly Buffer[]): void {
    const [begin, end] = [MESSAGE.begin, MESSAGE.end].map((type) => message(type, 0, Buffer.of(0, 0, 0, NFTABLES)));
    this.#netlink.requestSync("change a sandbox's network rules", begin, ...changes, end);
  }
}

function marked(addresses: ReadonlySet<number>, epoch: number): Buffer[] {
  return [...addresses].map((address) => element(bigEndian(address), valued(ELEMENT.data, u32(epoch))));
}
