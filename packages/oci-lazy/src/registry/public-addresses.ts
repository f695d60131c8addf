// Keeps requests that a stranger chose away from this machine, its networks and its cloud's metadata service.
import { type LookupAddress, lookup } from "node:dns";
import { BlockList, isIP, type LookupFunction } from "node:net";
import { networkInterfaces } from "node:os";
import { ImageError } from "../errors.ts";

const INTERNAL_RANGES = [
  "0.0.0.0/8",
  "10.0.0.0/8",
  "100.64.0.0/10",
  "127.0.0.0/8",
  // Azure's host service, which has a public address.
  "168.63.129.16/32",
  "169.254.0.0/16",
  "172.16.0.0/12",
  "192.0.0.0/24",
  "192.168.0.0/16",
  "198.18.0.0/15",
  "224.0.0.0/3",
  "::/96",
  "64:ff9b:1::/48",
  "2002::/16",
  "fc00::/7",
  "fe80::/9",
  "ff00::/8",
];

const familyOf = (address: string): "ipv4" | "ipv6" => (isIP(address) === 4 ? "ipv4" : "ipv6");

export function isPublicAddress(address: string): boolean {
  const internal = new BlockList();
  for (const range of INTERNAL_RANGES) {
    const [start, bits] = range.split("/");
    internal.addSubnet(start, Number(bits), familyOf(start));
    // As a NAT64 gateway would translate it.
    if (isIP(start) === 4) internal.addSubnet(`64:ff9b::${start}`, 96 + Number(bits), "ipv6");
  }
  for (const own of Object.values(networkInterfaces()).flat())
    if (own) internal.addAddress(own.address, familyOf(own.address));
  return !internal.check(address, familyOf(address));
}

function refusal(host: string): ImageError {
  return new ImageError(
    "IMAGE_FORBIDDEN",
    `${host} is an internal address, which only an admin key may reach. The operator can list it in VARVE_TEAM_REGISTRIES.`,
  );
}

/** Checks the very addresses that a connection is about to use, so that a name cannot change its answer in between. */
export const publicLookup: LookupFunction = (hostname, options, done) =>
  lookup(hostname, { ...options, all: true }, (error, addresses: LookupAddress[]) => {
    if (error) done(error, "");
    else if (!addresses.every(({ address }) => isPublicAddress(address))) done(refusal(hostname), "");
    else if (options.all) done(null, addresses);
    else done(null, addresses[0].address, addresses[0].family);
  });

/** For what `publicLookup` is never asked: an address, and a name that goes to a proxy. */
export async function checkPublic({ host, hostname }: URL): Promise<void> {
  const bare = hostname.replace(/^\[|\]$/g, "");
  // Behind a proxy this machine may be unable to resolve any outside name.
  const error = await new Promise((resolve) => publicLookup(bare, {}, resolve));
  if (error instanceof ImageError) throw refusal(host);
}
