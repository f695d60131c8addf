// Interfaces, addresses, routes and queues, as `ip` and `tc` would set them. The numbers are those of rtnetlink(7).
import type { NetworkNamespace } from "@varve/native";
import { attribute, attributesOf, bigEndian, FLAG, message, Netlink, text, tolerating, u32 } from "./netlink.ts";
import { block, prefixOf, type Range } from "./ranges.ts";

const RTM = {
  newLink: 16,
  deleteLink: 17,
  getLink: 18,
  newAddress: 20,
  newRoute: 24,
  deleteRoute: 25,
  getRoute: 26,
  newNeighbour: 28,
  newQueue: 36,
};
const LINK = { mac: 1, name: 3, info: 18, counters: 23, group: 27, namespaceFd: 28 };
const LINK_INFO = { kind: 1, data: 2, vethPeer: 1 };
const ADDRESS = { peer: 1, local: 2 };
const NEIGHBOUR = { address: 1, mac: 2, permanent: 0x80 };
const ROUTE = { destination: 1, device: 4, gateway: 5, metric: 6 };
const ROUTE_TYPE = { unicast: 1, local: 2, unreachable: 7 };
const QUEUE = { kind: 1, options: 2, root: 0xffffffff };
const TBF = { parameters: 1, rate64: 4, burst: 6, ethernet: 1 };
const AF_INET = 2;
const IFF_UP = 1;
const LOOPBACK_INDEX = 1;
const MAIN_TABLE = 254;
/** Marks the routes that claim a range. No routing daemon has this number. */
const VARVE_PROTOCOL = 86;
const STATIC_PROTOCOL = 4;
const CREATE = FLAG.create | FLAG.exclusive;

/** A larger bucket than the largest segment, where the rate allows, so that the kernel need not split it. */
const BURST = { seconds: 0.02, bytesMin: 4096 };
const BACKLOG = { seconds: 0.1, bytesMin: 128 << 10 };

export interface Interface {
  readonly index: number;
  readonly name: string;
  readonly group: number;
  readonly hasReceived: boolean;
}

export interface Route {
  readonly range: Range;
  readonly device: number | undefined;
  /** The range is the host's own address. */
  readonly isLocal: boolean;
  /** The ID of the server that has claimed the range with this route. */
  readonly claimant: number | undefined;
}

export interface VethEnd {
  readonly name: string;
  readonly mac: string;
}

const macBytes = (mac: string): Buffer => Buffer.from(mac.replaceAll(":", ""), "hex");
const linkHeader = (index = 0, up = 0): Buffer => u32(0, index, up, up);
const named = ({ name, mac }: VethEnd): Buffer[] => [
  attribute(LINK.name, text(name)),
  attribute(LINK.mac, macBytes(mac)),
];
const routeHeader = (prefix: number, protocol: number, type: number): Buffer =>
  Buffer.of(AF_INET, prefix, 0, 0, MAIN_TABLE, protocol, 0, type, 0, 0, 0, 0);

function claimParts(range: Range, id: number): Buffer[] {
  const header = routeHeader(prefixOf(range), VARVE_PROTOCOL, ROUTE_TYPE.unreachable);
  return [header, attribute(ROUTE.destination, bigEndian(range.first)), attribute(ROUTE.metric, u32(id))];
}

function parseInterface(body: Buffer): Interface {
  const attributes = attributesOf(body.subarray(16));
  const name = attributes.get(LINK.name)?.subarray(0, -1).toString() ?? "";
  return {
    index: body.readUInt32LE(4),
    name,
    group: attributes.get(LINK.group)?.readUInt32LE() ?? 0,
    hasReceived: attributes.get(LINK.counters)?.readBigUInt64LE() !== 0n,
  };
}

function parseRoute(body: Buffer): Route {
  const attributes = attributesOf(body.subarray(12));
  return {
    range: block(attributes.get(ROUTE.destination)?.readUInt32BE() ?? 0, body[1]),
    device: attributes.get(ROUTE.device)?.readUInt32LE(),
    isLocal: body[7] === ROUTE_TYPE.local,
    claimant: body[5] === VARVE_PROTOCOL ? attributes.get(ROUTE.metric)?.readUInt32LE() : undefined,
  };
}

/** One namespace's routing. It takes one request at a time. */
export class Routing implements AsyncDisposable {
  readonly #netlink: Netlink;

  constructor(namespace: NetworkNamespace) {
    this.#netlink = new Netlink(namespace, "route");
  }

  /** Throws `ENODEV` if there is none. */
  async find(name: string): Promise<Interface> {
    const request = message(RTM.getLink, 0, linkHeader(), attribute(LINK.name, text(name)));
    return parseInterface((await this.#netlink.request(`find ${name}`, request))[0]);
  }

  async interfaces(): Promise<Interface[]> {
    const request = message(RTM.getLink, FLAG.dump, linkHeader());
    return (await this.#netlink.request("list interfaces", request)).map(parseInterface);
  }

  /** The IPv4 routes of every table. */
  async routes(): Promise<Route[]> {
    const request = message(RTM.getRoute, FLAG.dump, u32(AF_INET, 0, 0));
    return (await this.#netlink.request("list routes", request)).map(parseRoute);
  }

  async addVeth(own: VethEnd, group: number, peer: VethEnd, peerNamespaceFd: number): Promise<void> {
    const far = [linkHeader(), ...named(peer), attribute(LINK.namespaceFd, u32(peerNamespaceFd))];
    const info = [
      attribute(LINK_INFO.kind, text("veth")),
      attribute(LINK_INFO.data, attribute(LINK_INFO.vethPeer, ...far)),
    ];
    const parts = [...named(own), attribute(LINK.group, u32(group)), attribute(LINK.info, ...info)];
    await this.#netlink.request(`add the veth ${own.name}`, message(RTM.newLink, CREATE, linkHeader(), ...parts));
  }

  /** Removes the interface of a name, or all those of a group. There need be none. */
  async remove(which: string | number): Promise<void> {
    const selector = typeof which === "string" ? attribute(LINK.name, text(which)) : attribute(LINK.group, u32(which));
    const request = message(RTM.deleteLink, 0, linkHeader(), selector);
    await tolerating(["ENODEV"], this.#netlink.request("remove an interface", request));
  }

  /**
   * Brings up an interface that has one neighbour. Its entry is permanent, because all namespaces together may learn
   * only 1,024 by default.
   */
  async raise(
    name: string,
    own: { readonly address: number; readonly prefix: number; readonly mac?: string },
    peer: { readonly address: number; readonly mac: string },
  ): Promise<void> {
    const { index } = await this.find(name);
    const mac = own.mac ? [attribute(LINK.mac, macBytes(own.mac))] : [];
    const address = [ADDRESS.local, ADDRESS.peer].map((type) => attribute(type, bigEndian(own.address)));
    const neighbour = [
      attribute(NEIGHBOUR.address, bigEndian(peer.address)),
      attribute(NEIGHBOUR.mac, macBytes(peer.mac)),
    ];
    await this.#netlink.request(
      `bring up ${name}`,
      message(RTM.newLink, 0, linkHeader(index, IFF_UP), ...mac),
      message(RTM.newAddress, CREATE, Buffer.of(AF_INET, own.prefix, 0, 0), u32(index), ...address),
      message(RTM.newNeighbour, FLAG.create | FLAG.replace, u32(AF_INET, index, NEIGHBOUR.permanent), ...neighbour),
    );
  }

  async raiseLoopback(): Promise<void> {
    await this.#netlink.request("bring up a loopback", message(RTM.newLink, 0, linkHeader(LOOPBACK_INDEX, IFF_UP)));
  }

  async addDefaultRoute(gateway: number): Promise<void> {
    const parts = [routeHeader(0, STATIC_PROTOCOL, ROUTE_TYPE.unicast), attribute(ROUTE.gateway, bigEndian(gateway))];
    await this.#netlink.request("add a default route", message(RTM.newRoute, CREATE, ...parts));
  }

  /** Shows other servers that the range is taken, and keeps packets for its unused addresses from leaving the host. */
  async claim(range: Range, id: number): Promise<void> {
    const request = message(RTM.newRoute, CREATE, ...claimParts(range, id));
    await tolerating(["EEXIST"], this.#netlink.request("add a route", request));
  }

  async unclaim(range: Range, id: number): Promise<void> {
    const request = message(RTM.deleteRoute, 0, ...claimParts(range, id));
    await tolerating(["ESRCH"], this.#netlink.request("remove a route", request));
  }

  /** Limits what an interface sends, with a token bucket. */
  async shape(name: string, bytesPerSecond: number): Promise<void> {
    const header = u32(0, (await this.find(name)).index, 0, QUEUE.root, 0);
    const bytesFor = ({ seconds, bytesMin }: typeof BURST): number =>
      Math.min(2 ** 30, Math.max(bytesMin, Math.round(bytesPerSecond * seconds)));
    const rate = [TBF.ethernet << 8, 0, Math.min(bytesPerSecond, 2 ** 32 - 1)];
    const options = attribute(
      QUEUE.options,
      attribute(TBF.parameters, u32(...rate, 0, 0, 0, bytesFor(BACKLOG), 0, 0)),
      attribute(TBF.rate64, u32(bytesPerSecond % 2 ** 32, Math.floor(bytesPerSecond / 2 ** 32))),
      attribute(TBF.burst, u32(bytesFor(BURST))),
    );
    const request = message(
      RTM.newQueue,
      FLAG.create | FLAG.replace,
      header,
      attribute(QUEUE.kind, text("tbf")),
      options,
    );
    await this.#netlink.request("limit bandwidth with the queue sch_tbf", request);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#netlink[Symbol.asyncDispose]();
  }
}
