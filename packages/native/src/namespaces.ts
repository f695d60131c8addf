import { rm, writeFile } from "node:fs/promises";
import { constants } from "node:os";
import { addon, checked } from "./addon.ts";

const native = addon as {
  namespaceCreateLater(path: string): Promise<number>;
  namespaceReleaseLater(path: string): Promise<number>;
  namespaceTapLater(path: string, name: string): Promise<number>;
  namespaceSettingLater(path: string, file: string, value: Uint8Array): Promise<number>;
  namespaceNetlink(path: string, protocol: number): number;
  namespaceSocket(path: string, role: number, address: string, port: number): number;
  namespaceNftablesLater(path: string, commands: Uint8Array, output: Uint8Array): Promise<number>;
};

const NETLINK_PROTOCOLS = { route: 0, netfilter: 12 };
const SOCKET_ROLES = { udp: 0, tcp: 1, client: 2 };

/** A network namespace that is mounted at a path. Whatever may wait for the kernel's locks runs on the thread pool. */
export class NetworkNamespace {
  readonly path: string;

  /** With no path, the one that this process is in. */
  constructor(path = "") {
    this.path = path;
  }

  /** Makes an empty one, which lasts until `remove`, and after that for as long as a process or socket is in it. */
  static async create(path: string): Promise<NetworkNamespace> {
    await writeFile(path, "", { flag: "wx" });
    const result = await native.namespaceCreateLater(path);
    if (result < 0) await rm(path);
    checked(result, "unshare");
    return new NetworkNamespace(path);
  }

  /** It may be repeated. */
  async remove(): Promise<void> {
    const result = await native.namespaceReleaseLater(this.path);
    if (result !== -constants.errno.EINVAL && result !== -constants.errno.ENOENT) checked(result, "umount");
    await rm(this.path, { force: true });
  }

  /** Adds a lasting tap with virtio headers, to which any process in the namespace may attach. */
  async addTap(name: string): Promise<void> {
    checked(await native.namespaceTapLater(this.path, name), "/dev/net/tun");
  }

  /** `name` is a path below /proc/sys/net. */
  async configure(name: string, value: string | number): Promise<void> {
    const file = `/proc/sys/net/${name}`;
    checked(await native.namespaceSettingLater(this.path, file, Buffer.from(`${value}`)), file);
  }

  /** Gives a non-blocking descriptor. */
  openNetlink(protocol: keyof typeof NETLINK_PROTOCOLS): number {
    return checked(native.namespaceNetlink(this.path, NETLINK_PROTOCOLS[protocol]), "socket");
  }

  /** Gives a bound descriptor for `node:net` or `node:dgram`. The address is IPv4. */
  listen(protocol: "tcp" | "udp", address: string, port: number): number {
    return checked(native.namespaceSocket(this.path, SOCKET_ROLES[protocol], address, port), "bind");
  }

  /** Gives the descriptor of a TCP connection that may be under way. Its first read or write reports a refusal. */
  connect(address: string, port: number): number {
    return checked(native.namespaceSocket(this.path, SOCKET_ROLES.client, address, port), "connect");
  }

  /**
   * Runs `nft` commands as one transaction, and gives the start of their output. Throws `ENOENT` without libnftables,
   * and `NFT_REFUSED` with its complaint. Calls wait for each other while they hold a thread of the pool.
   */
  async nftables(commands: string, outputBytes = 4096): Promise<string> {
    const output = Buffer.alloc(outputBytes);
    const result = await native.namespaceNftablesLater(this.path, Buffer.from(`${commands}\0`), output);
    const text = output.toString("utf8", 0, output.indexOf(0));
    if (checked(result, "libnftables") !== 0) throw Object.assign(new Error(text.trim()), { code: "NFT_REFUSED" });
    return text;
  }
}
