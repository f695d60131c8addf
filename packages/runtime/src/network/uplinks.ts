import { open } from "node:fs/promises";
import { NetworkNamespace } from "@varve/native";
import { codeOf } from "@varve/native/portable";
import { RuntimeError } from "../errors.ts";
import { loadFilter, UPLINK_NAME } from "./filter.ts";
import { forgetFlowsFrom } from "./flows.ts";
import { INTERFACE_PREFIX } from "./host-table.ts";
import { tolerating } from "./netlink.ts";
import { includes, type Range, toCidr } from "./ranges.ts";
import { Routing } from "./routing.ts";

const PAIR_PREFIX = 31;

const hex = (address: number): string => address.toString(16).padStart(8, "0");
const nameOf = (hostAddress: number): string => INTERFACE_PREFIX + hex(hostAddress);
const endAt = (address: number): { address: number; prefix: number; mac: string } => ({
  address,
  prefix: PAIR_PREFIX,
  mac: `06:01${hex(address).replace(/../g, ":$&")}`,
});

/** The veths between guests' namespaces and the host. Each has an even address on the host, and the next one inside. */
export class Uplinks {
  readonly #range: Range;
  readonly #group: number;
  readonly #host = new NetworkNamespace();
  readonly #used = new Set<number>();
  #next: number;

  constructor(range: Range, group: number) {
    this.#range = range;
    this.#group = group;
    this.#next = range.first;
  }

  get isFull(): boolean {
    return 2 * this.#used.size > this.#range.last - this.#range.first;
  }

  /** Keeps an earlier server's veth, if it is still on this host and within the range. */
  async adopt(hostAddress: number): Promise<boolean> {
    await using routing = new Routing(this.#host);
    const found = await tolerating(["ENODEV"], routing.find(nameOf(hostAddress)));
    if (found?.group !== this.#group || !includes([this.#range], hostAddress)) return false;
    this.#used.add(hostAddress);
    return true;
  }

  /** Gives the host's address on the new veth. The guest reaches nothing through it yet. */
  async connect(namespace: NetworkNamespace, isNew: boolean): Promise<number> {
    await using undo = new AsyncDisposableStack();
    const address = undo.adopt(this.#allocate(), (taken) => this.free(taken));
    const [name, near, far] = [nameOf(address), endAt(address), endAt(address + 1)];
    await using host = new Routing(this.#host);
    await using inside = new Routing(namespace);
    await using file = await open(namespace.path);
    if (!isNew) await inside.remove(UPLINK_NAME);
    await loadFilter(namespace, address, isNew);
    const add = (): Promise<void> =>
      host.addVeth({ name, ...near }, this.#group, { name: UPLINK_NAME, ...far }, file.fd);
    await add().catch(async (error: unknown) => {
      if (codeOf(error) !== "EEXIST") throw error;
      // The kernel frees a namespace, and with it a veth, some time after its last use.
      await host.remove(name);
      await add();
    });
    await tolerating(["ENOENT"], this.#host.configure(`ipv6/conf/${name}/disable_ipv6`, 1));
    await host.raise(name, near, far);
    await inside.raise(UPLINK_NAME, far, near);
    await inside.addDefaultRoute(address);
    undo.move();
    return address;
  }

  /** A VM that ends closes no connection, and the host would keep each in its table for five days. */
  async forgetFlows(hostAddress: number): Promise<void> {
    await using routing = new Routing(this.#host);
    const found = await tolerating(["ENODEV"], routing.find(nameOf(hostAddress)));
    if (found?.hasReceived !== false) await forgetFlowsFrom(this.#host, hostAddress + 1);
  }

  free(hostAddress: number): void {
    this.#used.delete(hostAddress);
  }

  /** Goes round the range, so that an address stays unused for as long as it can. */
  #allocate(): number {
    if (this.isFull) {
      const message = `Every address of ${toCidr(this.#range)} is in use. Pause or kill sandboxes, or give the server a larger --network-range.`;
      throw new RuntimeError("NODE_FULL", message);
    }
    for (;;) {
      const address = this.#next;
      this.#next = address + 2 > this.#range.last ? this.#range.first : address + 2;
      if (this.#used.has(address)) continue;
      this.#used.add(address);
      return address;
    }
  }
}
