// A template's NetworkPolicy rules, as a sandbox's policy.
import { isIPv4, isIPv6 } from "node:net";
import type { NetworkRule, SandboxTemplate } from "../kinds.ts";
import { invalid, unsupported } from "./spec.ts";

const ADDRESSES = 2 ** 32;
const BLOCKS_MAX = 1000;
const DNS_PORT = 53;
/** agent-sandbox's defaults. */
const PRIVATE_BLOCKS = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "169.254.0.0/16"];
const RESOLVERS = ["8.8.8.8/32", "1.1.1.1/32"];

export interface Egress {
  readonly allowOut: readonly string[];
  readonly denyOut: readonly string[];
}

export interface Network {
  readonly egress: Egress;
  /** Whether a sandbox's ports answer without its traffic token. */
  readonly allowPublicTraffic: boolean;
}

/** The end is not part of it. */
type Range = readonly [start: number, end: number];

export const UNMANAGED: Network = { egress: { allowOut: [], denyOut: [] }, allowPublicTraffic: true };

/** An IPv6 block gives nothing, since guests have no IPv6. */
function rangesOf(cidr: string, field = ""): Range[] {
  const [, address = "", bits] = /^(.+)\/(\d{1,3})$/.exec(cidr) ?? [];
  if (isIPv6(address) && Number(bits) <= 128) return [];
  if (!isIPv4(address) || Number(bits) > 32) throw invalid(field, `"${cidr}" is not a block such as 203.0.113.0/24`);
  const size = 2 ** (32 - Number(bits));
  const number = address.split(".").reduce((sum, part) => 256 * sum + Number(part), 0);
  return [[number - (number % size), number - (number % size) + size]];
}

function complement(ranges: readonly Range[]): Range[] {
  const gaps: Range[] = [];
  let reached = 0;
  for (const [start, end] of [...ranges.toSorted((a, b) => a[0] - b[0]), [ADDRESSES, ADDRESSES]]) {
    if (start > reached) gaps.push([reached, start]);
    reached = Math.max(reached, end);
  }
  return gaps;
}

function blocksOf([first, end]: Range): string[] {
  const blocks: string[] = [];
  for (let start = first, bits = 0; start < end; ) {
    const size = 2 ** (32 - bits);
    if (start % size !== 0 || start + size > end) bits++;
    else {
      blocks.push(`${[24, 16, 8, 0].map((shift) => (start >>> shift) & 255).join(".")}/${bits}`);
      [start, bits] = [start + size, 0];
    }
  }
  return blocks;
}

const isForDns = ({ ports = [] }: NetworkRule): boolean =>
  ports.length > 0 && ports.every(({ port, endPort = DNS_PORT }) => port === DNS_PORT && endPort === DNS_PORT);

function allowedBy(rule: NetworkRule, index: number): Range[] {
  const field = `spec.networkPolicy.egress[${index}]`;
  // Varve answers a guest's queries itself, so such a rule need open nothing.
  if (isForDns(rule)) return [];
  if (rule.ports?.length)
    throw unsupported(`${field}.ports`, "a sandbox's policy opens whole addresses. Leave the ports out");
  if (!rule.to?.length) return [[0, ADDRESSES]];
  return rule.to.flatMap(({ ipBlock }, at) => {
    if (!ipBlock) throw unsupported(`${field}.to[${at}]`, "a sandbox's policy knows no pods. Use ipBlock");
    const excepted = (ipBlock.except ?? []).flatMap((cidr) => rangesOf(cidr, `${field}.to[${at}].ipBlock.except`));
    return complement([...complement(rangesOf(ipBlock.cidr, `${field}.to[${at}].ipBlock.cidr`)), ...excepted]);
  });
}

function egressOf(rules: readonly NetworkRule[]): Egress {
  const denied = complement(rules.flatMap(allowedBy));
  const isOpen = ([address]: Range): boolean => !denied.some(([start, end]) => start <= address && address < end);
  const resolves = rules.some(isForDns) || RESOLVERS.flatMap((cidr) => rangesOf(cidr)).some(isOpen);
  // Varve resolves names unless everything is denied, so the same addresses have two spellings.
  const egress = resolves
    ? { allowOut: [], denyOut: denied.flatMap(blocksOf) }
    : { allowOut: complement(denied).flatMap(blocksOf), denyOut: ["0.0.0.0/0"] };
  if (Math.max(egress.allowOut.length, egress.denyOut.length) <= BLOCKS_MAX) return egress;
  throw unsupported("spec.networkPolicy.egress", `it comes to over ${BLOCKS_MAX} blocks. Use fewer and larger ones`);
}

/** Throws a `Problem` that names the field. It never opens more than the rules do. */
export function networkOf({ networkPolicy, networkPolicyManagement }: Partial<SandboxTemplate["spec"]>): Network {
  if (networkPolicyManagement === "Unmanaged") return UNMANAGED;
  if (!networkPolicy) return { egress: { allowOut: [], denyOut: PRIVATE_BLOCKS }, allowPublicTraffic: false };
  const { ingress = [], egress = [] } = networkPolicy;
  return {
    egress: egressOf(egress),
    allowPublicTraffic: ingress.some(({ from, ports }) => !from?.length && !ports?.length),
  };
}
