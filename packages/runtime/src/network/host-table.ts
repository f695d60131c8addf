// The host's own table. It holds the operator's perimeter, and does not change as sandboxes come and go.
import { REFUSE_CHAIN, replacing } from "./filter.ts";
import { type Range, toCidr, toText } from "./ranges.ts";
import { type Opening, type Perimeter, PRIVATE } from "./settings.ts";

/** Every server's veths start with it. */
export const INTERFACE_PREFIX = "varve";

export const tableName = (id: number): string => `varve-${id.toString(16).padStart(8, "0")}`;

const spelled = ({ first, last }: Range): string =>
  first === last ? toText(first) : `${toText(first)}-${toText(last)}`;

const rangeSet = (name: string, ranges: readonly Range[]): string =>
  `set ${name} { type ipv4_addr; flags interval; elements = { ${ranges.map(spelled).join(", ")} }; }`;

const opened = ({ range, port }: Opening): string =>
  `ip daddr ${toCidr(range)}${port === undefined ? "" : ` meta l4proto { tcp, udp } th dport ${port}`} accept`;

/**
 * `id` is also the interface group of the server's veths. `unrouted` has the indexes of interfaces between which the host
 * did not forward before the server turned forwarding on.
 */
export function hostTable(id: number, perimeter: Perimeter, unrouted: readonly number[]): string {
  const between = `{ ${unrouted.join(", ")} }`;
  // Guests are judged before any other table's DNAT, which would make a published port of the host look like a container.
  return replacing(
    tableName(id),
    `
  ${rangeSet("forbidden", perimeter.forbidden)}
  ${rangeSet("private", PRIVATE)}
  ${REFUSE_CHAIN}
  chain prerouting {
    type filter hook prerouting priority mangle;
    iifgroup ${id} goto from_guest
  }
  chain from_guest {
    meta nfproto != ipv4 drop
    fib saddr . iif oif missing drop
    ct state invalid,untracked drop
    ct direction reply accept
    fib daddr type { local, broadcast, anycast, multicast } goto refuse
    ip daddr @forbidden goto refuse
    ${perimeter.openings.map(opened).join("\n    ")}
    ip daddr @private goto refuse
  }
  chain input {
    type filter hook input priority filter;
    iifgroup ${id} ct direction original drop
  }
  chain forward {
    type filter hook forward priority filter;
    iifgroup ${id} goto outbound
    oifgroup ${id} goto inbound
    ${unrouted.length > 0 ? `meta nfproto ipv4 iif ${between} oif ${between} drop` : ""}
  }
  chain outbound {
    oifname "${INTERFACE_PREFIX}*" drop
    ip daddr @forbidden drop
    tcp flags & syn == syn tcp option maxseg size set rt mtu
  }
  chain inbound {
    ct direction reply accept
    drop
  }
  chain postrouting {
    type nat hook postrouting priority srcnat;
    iifgroup ${id} ip saddr ${toCidr(perimeter.range)} masquerade
  }
`,
  );
}
