// A small world for guests with a network: a host, and one machine outside it, each in a namespace with no route out.
import { randomInt } from "node:crypto";
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { mkdtemp, readdir, rm } from "node:fs/promises";
import { createServer as createHttpServer, type RequestListener } from "node:http";
import { type AddressInfo, createServer, type Server, Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { NetworkNamespace } from "@varve/native";
import packets, { type Answer } from "dns-packet";
import type { Sandbox } from "e2b";
import { GATEWAY_ADDRESS } from "../../packages/runtime/src/network/addresses.ts";
import { readLinkRecord } from "../../packages/runtime/src/network/link.ts";
import { toText } from "../../packages/runtime/src/network/ranges.ts";
import { serveAtGateway } from "../../packages/runtime/src/network/services.ts";
import { output } from "./run.ts";
import { type ServerOptions, TestServer } from "./server.ts";

/** The public ones are set aside for documentation (RFC 5737, RFC 3849). */
export const HOST = { public: "203.0.113.1", private: "10.9.0.1", ipv6: "2001:db8::1" } as const;
/** The outside machine has them all. */
export const OUTSIDE = {
  public: "203.0.113.10",
  second: "203.0.113.11",
  third: "203.0.113.12",
  dns: "203.0.113.53",
  private: "10.9.0.10",
  ipv6: "2001:db8::10",
} as const;

const NO_SUCH_NAME = 3;

/** A command that runs the rest of its arguments in the namespace. */
export const entering = ({ path }: NetworkNamespace): string[] => ["nsenter", `--net=${path}`];

/** Gives the output of a shell script that must succeed in the namespace. */
export function shell(namespace: NetworkNamespace, script: string): Promise<string> {
  const [program, ...args] = entering(namespace);
  return output(program, [...args, "sh", "-ec", script], { env: { PATH: `${process.env.PATH}:/usr/sbin:/sbin` } });
}

/**
 * Makes `br0`. Left alone, a bridge takes the lowest hardware address of its ports, so a new port could make it deaf to
 * the others for long enough to end their idle connections.
 */
export async function addBridge(namespace: NetworkNamespace, cidr: string): Promise<void> {
  const add = "ip link add br0 address 02:00:00:00:00:01 type bridge";
  await shell(namespace, `${add}; ip address add ${cidr} dev br0; ip link set br0 up`);
}

export const connectIn = (namespace: NetworkNamespace, address: string, port: number): Socket =>
  new Socket({ fd: namespace.connect(address, port), readable: true, writable: true, allowHalfOpen: true });

function joinSockets(a: Socket, b: Socket): void {
  for (const [from, to] of [
    [a, b],
    [b, a],
  ]) {
    from.setNoDelay().pipe(to);
    from.on("error", () => to.destroy()).on("close", () => to.destroySoon());
  }
}

/** Answers with the address that was asked, and the one that asked. */
const describeRequest: RequestListener = ({ socket }, response) =>
  response.end(`${socket.localAddress} from ${socket.remoteAddress}`);

/** The outside machine serves HTTP on port 80 and DNS, from this process. */
export class TestNetwork implements AsyncDisposable {
  readonly host: NetworkNamespace;
  readonly outside: NetworkNamespace;
  /** The addresses of each name that the outside's DNS knows. */
  readonly names = new Map<string, readonly string[]>([["outside.test", [OUTSIDE.public]]]);
  /** Every name that it was asked. */
  readonly queries: string[] = [];
  onRequest: RequestListener = describeRequest;
  readonly #resources: AsyncDisposableStack;
  readonly #sockets = new Set<Socket>();

  private constructor(host: NetworkNamespace, outside: NetworkNamespace, resources: AsyncDisposableStack) {
    this.host = host;
    this.outside = outside;
    this.#resources = resources;
  }

  static async start(): Promise<TestNetwork> {
    await using undo = new AsyncDisposableStack();
    const resources = undo.use(new AsyncDisposableStack());
    const directory = await mkdtemp(join(tmpdir(), "varve-network-"));
    resources.defer(() => rm(directory, { recursive: true }));
    const make = async (name: string): Promise<NetworkNamespace> =>
      resources.adopt(await NetworkNamespace.create(join(directory, name)), (made) => made.remove());
    const network = new TestNetwork(await make("host"), await make("outside"), resources);
    const raising = ({ ipv6, ...ipv4 }: Record<string, string>): string =>
      [
        ...Object.values(ipv4).map((address) => `ip address add ${address}/24 dev eth0`),
        `[ ! -d /proc/sys/net/ipv6 ] || ip address add ${ipv6}/64 dev eth0 nodad`,
        "ip link set lo up; ip link set eth0 up",
      ].join("\n");
    await network.host.configure("ipv4/ip_forward", 0);
    await shell(network.host, `ip link add eth0 type veth peer eth0 netns ${network.outside.path}\n${raising(HOST)}`);
    await shell(network.outside, raising(OUTSIDE));
    network.serve(
      network.outside,
      80,
      createHttpServer((request, response) => network.onRequest(request, response)),
    );
    network.serveNames(OUTSIDE.dns, (name) => {
      network.queries.push(name);
      return network.names.get(name);
    });
    undo.move();
    return network;
  }

  /** A server on the host, whose guests have a network. The SDK reaches it as usual. Dispose of it before this. */
  async startServer(options: ServerOptions = {}): Promise<TestServer> {
    return await TestServer.start(await this.serverOptions(options));
  }

  async serverOptions(options: ServerOptions = {}): Promise<ServerOptions> {
    const port = await this.expose();
    const args = ["--network", "nat", "--network-dns", OUTSIDE.dns, "--port", `${port}`, ...(options.args ?? [])];
    return { ...options, args, launcher: entering(this.host) };
  }

  /** Gives a port of this process's loopback that leads to a place that the host reaches: by default, its own same port. */
  async expose(address = "127.0.0.1", port?: number): Promise<number> {
    const relay = createServer({ allowHalfOpen: true }, (near) => {
      try {
        joinSockets(near, connectIn(this.host, address, port ?? near.localPort ?? 0));
      } catch {
        near.resetAndDestroy();
      }
    });
    await once(this.#keep(relay).listen(0, "127.0.0.1"), "listening");
    return (relay.address() as AddressInfo).port;
  }

  /** Has a TCP or HTTP server of this process listen at every address of a namespace. */
  serve(namespace: NetworkNamespace, port: number, server: Server): void {
    this.#keep(server).listen({ fd: namespace.listen("tcp", "0.0.0.0", port) });
  }

  /** Leads a port of a namespace to one of this process's loopback, such as a registry's or MinIO's. */
  bring(namespace: NetworkNamespace, port: number, loopbackPort = port): void {
    const relay = createServer({ allowHalfOpen: true }, (near) =>
      joinSockets(near, new Socket({ allowHalfOpen: true }).connect(loopbackPort, "127.0.0.1")),
    );
    this.serve(namespace, port, relay);
  }

  /** A name server at one of the outside's addresses. */
  serveNames(address: string, lookUp: (name: string) => readonly string[] | undefined): void {
    const reply = ({ id, questions = [] }: packets.Packet): packets.Packet => {
      const [{ name, type }] = questions;
      const found = lookUp(name);
      const answers = (type === "A" ? (found ?? []) : []).map((data): Answer => ({ type: "A", name, ttl: 1, data }));
      return {
        id,
        type: "response",
        flags: packets.RECURSION_AVAILABLE | (found ? 0 : NO_SUCH_NAME),
        questions,
        answers,
      };
    };
    const udp = createSocket("udp4").bind({ fd: this.outside.listen("udp", address, 53) });
    this.#resources.use(udp);
    udp.on("message", (query, from) => udp.send(packets.encode(reply(packets.decode(query))), from.port, from.address));
    const tcp = createServer((socket) =>
      socket.on("data", (query: Buffer) => socket.end(packets.streamEncode(reply(packets.decode(query.subarray(2)))))),
    );
    this.#keep(tcp).listen({ fd: this.outside.listen("tcp", address, 53) });
  }

  /** Ends every connection to its relays and servers, such as those that idle clients keep. */
  hangUp(): void {
    for (const socket of this.#sockets) socket.destroy();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#resources.disposeAsync();
  }

  #keep(server: Server): Server {
    const sockets = this.#sockets;
    server.on("connection", (socket) => {
      sockets.add(socket.on("error", () => {}).on("close", () => sockets.delete(socket)));
    });
    this.#resources.defer(() => {
      server.close();
      this.hangUp();
    });
    return server;
  }
}

export interface FoundLink {
  readonly namespace: NetworkNamespace;
  /** Where the server's host reaches the guest. */
  readonly address: string;
}

/** Has each link say which it is, and asks through the sandbox's gateway. */
export async function linkOf({ directory }: TestServer, sandbox: Sandbox): Promise<FoundLink> {
  using services = new DisposableStack();
  const links: FoundLink[] = [];
  const port = randomInt(1024, 2 ** 16);
  for (const name of (await readdir(join(directory, "network"))).filter((name) => !name.includes("."))) {
    const namespace = new NetworkNamespace(join(directory, "network", name));
    const { hostAddress } = (await readLinkRecord(namespace)) ?? {};
    if (hostAddress === undefined) continue;
    const index = links.push({ namespace, address: toText(hostAddress + 1) }) - 1;
    services.use(serveAtGateway(namespace, port, 1, (socket) => socket.end(`${index}`)));
  }
  const { stdout } = await sandbox.commands.run(`cat </dev/tcp/${GATEWAY_ADDRESS}/${port}`, { timeoutMs: 0 });
  return links[Number(stdout)];
}
