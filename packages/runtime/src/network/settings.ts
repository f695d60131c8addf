// What the operator says of the network.
import { RuntimeError } from "../errors.ts";
import { complement, parseRange, prefixOf, type Range, rangesIn, subtract, toCidr, union } from "./ranges.ts";

const NETWORK_MODES = ["nat", "none"] as const;
const DEFAULT_NETWORK_RANGE = "10.213.0.0/16";
const RANGE_PREFIX = { min: 12, max: 28 };
const ENTRIES_MAX = 256;

export const PRIVATE = rangesIn(["10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "198.18.0.0/15"]);

/** No setting opens these. The two single addresses are the metadata services of Alibaba's cloud and of Azure. */
const FORBIDDEN = rangesIn([
  "0.0.0.0/8",
  "100.100.100.200",
  "127.0.0.0/8",
  "168.63.129.16",
  "169.254.0.0/16",
  "192.0.0.0/24",
  "224.0.0.0/3",
]);

export interface NetworkSettings {
  /** With `none`, the default, guests reach nothing and the host's own network is not touched. */
  readonly mode?: (typeof NETWORK_MODES)[number];
  /** A private CIDR block, of which each sandbox takes two addresses. */
  readonly range?: string;
  /** Private ranges that guests may reach, each as `CIDR` or `CIDR:PORT`. */
  readonly allow?: readonly string[];
  /** Further ranges that no guest reaches, such as a public address that a cloud maps to this host. */
  readonly deny?: readonly string[];
  /** Each as `ADDRESS` or `ADDRESS:PORT`. By default those in the host's /etc/resolv.conf. */
  readonly dns?: readonly string[];
}

export interface Opening {
  readonly range: Range;
  readonly port: number | undefined;
}

export const badSetting = (flag: string, value: string, problem: string): RuntimeError =>
  new RuntimeError("BAD_REQUEST", `${flag} ${JSON.stringify(value)} ${problem}`);

export const isPort = (text: string): boolean => /^[1-9]\d{0,4}$/.test(text) && Number(text) <= 65535;

function parseBlock(flag: string, text: string, whole = text): Range {
  const range = parseRange(text);
  if (!range) throw badSetting(flag, whole, "is not an IPv4 address or CIDR block, such as 10.1.2.0/24.");
  // In 10.1.2.3/8 either part may be the slip, and a guess could open too much.
  if (text.includes("/") && toCidr(range) !== text) {
    throw badSetting(flag, whole, `is not the start of its block. Write ${toCidr(range)}, or a longer prefix.`);
  }
  return range;
}

function parsePrivate(flag: string, text: string, whole = text): Range {
  const range = parseBlock(flag, text, whole);
  if (subtract([range], PRIVATE).length === 0) return range;
  throw badSetting(flag, whole, `must lie within a private range: ${PRIVATE.map(toCidr).join(", ")}.`);
}

function parseOpening(text: string): Opening {
  const [block, port, ...rest] = text.split(":");
  const range = parsePrivate("--network-allow", rest.length > 0 ? text : block, text);
  if (port !== undefined && !isPort(port)) throw badSetting("--network-allow", text, "needs a port from 1 to 65535.");
  return { range, port: port === undefined ? undefined : Number(port) };
}

/** What no tenant's policy can widen. */
export class Perimeter {
  /** Where sandboxes' own addresses come from. */
  readonly range: Range;
  readonly openings: readonly Opening[];
  /** These win over the openings. */
  readonly forbidden: readonly Range[];

  constructor({ range = DEFAULT_NETWORK_RANGE, allow = [], deny = [] }: NetworkSettings) {
    if (Math.max(allow.length, deny.length) > ENTRIES_MAX) {
      throw new RuntimeError(
        "BAD_REQUEST",
        `--network-allow and --network-deny take at most ${ENTRIES_MAX} ranges each.`,
      );
    }
    this.range = parsePrivate("--network-range", range);
    const prefix = prefixOf(this.range);
    if (prefix < RANGE_PREFIX.min || prefix > RANGE_PREFIX.max) {
      throw badSetting("--network-range", range, `needs a prefix from /${RANGE_PREFIX.min} to /${RANGE_PREFIX.max}.`);
    }
    this.openings = allow.map(parseOpening);
    const denied = deny.map((text) => parseBlock("--network-deny", text));
    this.forbidden = union(FORBIDDEN, denied, [this.range]);
  }

  /** The addresses that a guest may reach at `port`, or with none, at some port. */
  permitted(hostAddresses: readonly Range[], port?: number): Range[] {
    const fitting = this.openings.filter((opening) => port === undefined || (opening.port ?? port) === port);
    const open = [...complement(PRIVATE), ...fitting.map(({ range }) => range)];
    return subtract(open, [...this.forbidden, ...hostAddresses]);
  }
}
