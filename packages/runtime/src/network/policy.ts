// What a tenant says of a sandbox's network, in E2B's terms.
import { isIPv4, isIPv6 } from "node:net";
import { domainToASCII } from "node:url";
import { z } from "zod";
import { complement, parseRange, type Range, rangesIn, subtract, union } from "./ranges.ts";

const ENTRIES_MAX = 1000;
const DNS_SERVERS_MAX = 8;
const NAME_LENGTH_MAX = 253;
const BYTES_PER_SECOND = { min: 1024, max: 2 ** 37 };
export const RESOLVED_MAX = 1024;

function isAddressOrBlock(text: string): boolean {
  const [, address = ""] = /^([\da-f:.]+)(?:\/(?:12[0-8]|1[01]\d|[1-9]?\d))?$/i.exec(text) ?? [];
  return parseRange(text) !== undefined || isIPv6(address);
}

/** Gives `name`, `*.name` or `*` as DNS spells it, if the text is one of these. */
function parseDomain(text: string): string | undefined {
  if (text === "*") return text;
  const wildcard = text.startsWith("*.") ? "*." : "";
  const spelled = text.slice(wildcard.length).replace(/\.$/, "");
  if (!/^[\p{L}\p{M}\p{N}_.-]+$/u.test(spelled)) return undefined;
  const name = domainToASCII(spelled);
  const valid = name.length <= NAME_LENGTH_MAX && /^([\w-]{1,63}\.)*(?!\d+$)[\w-]{1,63}$/.test(name);
  return valid ? wildcard + name : undefined;
}

function list(field: string, max: number, accepts: (text: string) => boolean, expected: string) {
  const entry = z.string().refine((text) => text.length <= 2 * NAME_LENGTH_MAX && accepts(text), {
    error: ({ input }) => `${field} has ${JSON.stringify(String(input).slice(0, 80))}, which is not ${expected}.`,
  });
  return z.array(entry).max(max, `${field} may have at most ${max} entries.`).optional();
}

const fieldsSchema = z.object({
  /** False is the same as denying 0.0.0.0/0. */
  allowInternetAccess: z.boolean().optional(),
  /** Wins over `denyOut`, but never over the operator's blocks. */
  allowOut: list(
    "allowOut",
    ENTRIES_MAX,
    (text) => isAddressOrBlock(text) || parseDomain(text) !== undefined,
    "an address, a CIDR block, or a domain such as example.com or *.example.com (with no scheme, port or path)",
  ),
  denyOut: list(
    "denyOut",
    ENTRIES_MAX,
    isAddressOrBlock,
    "an address or a CIDR block. Domains cannot be denied: deny 0.0.0.0/0, and list the wanted ones in allowOut",
  ),
  /** They count only while `allowOut` has a domain. */
  dnsServers: list("dnsServers", DNS_SERVERS_MAX, isIPv4, "an IPv4 address"),
});

/** Entries are kept as they were written. `{}` allows the internet. */
export type NetworkPolicy = z.infer<typeof fieldsSchema>;

const domainsOf = ({ allowOut = [] }: NetworkPolicy): string[] =>
  allowOut.flatMap((text) => (isAddressOrBlock(text) ? [] : (parseDomain(text) ?? [])));

const notDenied = ({ allowInternetAccess = true, denyOut = [] }: NetworkPolicy): Range[] =>
  allowInternetAccess ? complement(rangesIn(denyOut)) : [];

export const networkPolicySchema = fieldsSchema.refine(
  (policy) => notDenied(policy).length === 0 || domainsOf(policy).length === 0,
  {
    path: ["allowOut"],
    error: "Domains in allowOut restrict nothing by themselves. Add 0.0.0.0/0 (ALL_TRAFFIC) to denyOut.",
    when: ({ issues }) => issues.length === 0,
  },
);

const rateError = `A bandwidth limit is a whole number of bytes a second, from ${BYTES_PER_SECOND.min} to ${BYTES_PER_SECOND.max}.`;
const rateSchema = z.int(rateError).min(BYTES_PER_SECOND.min, rateError).max(BYTES_PER_SECOND.max, rateError);

/** Apart from the policy, which an update replaces whole. Egress is what the guest sends. */
export const bandwidthSchema = z.object({
  egressBytesPerSecond: rateSchema.optional(),
  ingressBytesPerSecond: rateSchema.optional(),
});

export type Bandwidth = z.infer<typeof bandwidthSchema>;

/** The addresses that a guest was given for its allowed domains, oldest first. Its memory may still hold them. */
export const resolvedNamesSchema = z.array(z.tuple([z.string().max(NAME_LENGTH_MAX), z.ipv4()])).max(RESOLVED_MAX);

export type ResolvedNames = z.infer<typeof resolvedNamesSchema>;

/** A policy, in the form in which it is enforced. */
export class Rules {
  /** What the guest reaches without asking for a name. */
  readonly reachable: readonly Range[];
  readonly dnsServers: readonly string[];
  readonly #domains: ReadonlySet<string>;
  readonly #resolvesAll: boolean;

  /** `permitted` is all that the operator lets any guest reach. */
  constructor(policy: NetworkPolicy, permitted: readonly Range[]) {
    this.#domains = new Set(domainsOf(policy));
    this.dnsServers = this.hasDomains ? (policy.dnsServers ?? []) : [];
    const open = notDenied(policy);
    const wanted = union(open, rangesIn([...(policy.allowOut ?? []), ...this.dnsServers]));
    this.reachable = subtract(wanted, complement(permitted));
    this.#resolvesAll = open.length > 0 || complement(wanted).length === 0;
  }

  get hasDomains(): boolean {
    return this.#domains.size > 0;
  }

  /** Whether `allowOut` has the name, which is in lower case. A wildcard covers every depth, but not the name itself. */
  lists(name: string): boolean {
    for (let dot = name.indexOf("."); dot >= 0; dot = name.indexOf(".", dot + 1)) {
      if (this.#domains.has(`*${name.slice(dot)}`)) return true;
    }
    return this.#domains.has(name) || this.#domains.has("*");
  }

  resolves(name: string): boolean {
    return this.#resolvesAll || this.lists(name);
  }
}
