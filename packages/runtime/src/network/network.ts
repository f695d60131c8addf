import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { NetworkNamespace } from "@varve/native";
import { codeOf, messageOf } from "@varve/native/portable";
import pLimit from "p-limit";
import type { Logger } from "pino";
import { Background } from "../async/background.ts";
import { RuntimeError, storageFull } from "../errors.ts";
import { namesIn } from "../host/files.ts";
import { ID_PATTERN, newId } from "../ids.ts";
import { DNS_PORT } from "./dns/messages.ts";
import { hostNameServers, type NameServer, parseNameServer } from "./dns/upstream.ts";
import { Gate, type Surroundings } from "./gate.ts";
import { HostNetwork } from "./host-network.ts";
import { type LinkRecord, NetworkLink, readLinkRecord, removeLink, type Slot, writeLinkRecord } from "./link.ts";
import { createGuestNamespace, isGuestNamespace } from "./namespace.ts";
import { toCidr } from "./ranges.ts";
import { type NetworkSettings, Perimeter } from "./settings.ts";
import { Uplinks } from "./uplinks.ts";

const SPARE_SLOTS = 8;
/** Lets the start that took a slot answer first, unless slots are running out. */
const REFILL_DELAY_MS = { ample: 300, scarce: 50 };
const REVIEW_MS = 5000;
/** For what starts a program, or takes longer with every link. */
const SLOW_REVIEW_MS = 60_000;

export interface NetworkOptions extends NetworkSettings {
  /** Its own, in the data directory. */
  readonly directory: string;
  readonly logger: Logger;
}

/** Gives machines their links. Disposal leaves those that machines hold, and with none, leaves nothing on the host. */
export class Network implements AsyncDisposable {
  /** For the server's log. */
  readonly summary: string;
  readonly #directory: string;
  readonly #perimeter: Perimeter;
  readonly #chosenNameServers: readonly NameServer[];
  readonly #surroundings: Surroundings;
  readonly #host: HostNetwork;
  /** There are none with the network off. */
  readonly #uplinks: Uplinks | undefined;
  readonly #background: Background;
  /** The kernel makes one interface at a time, so more would only hold threads of the pool. */
  readonly #making = pLimit(1);
  readonly #spares: Slot[] = [];
  readonly #links = new Map<string, NetworkLink>();
  #isRefilling = false;

  private constructor({ directory, logger, ...settings }: NetworkOptions) {
    this.#directory = directory;
    this.#perimeter = new Perimeter(settings);
    this.#chosenNameServers = settings.dns?.map(parseNameServer) ?? [];
    const permitted = this.#perimeter.permitted([]);
    this.#surroundings = { permitted, permittedForDns: [], nameServers: [], logger };
    this.#host = new HostNetwork(directory, logger);
    this.#background = new Background(logger);
    const { range, openings } = this.#perimeter;
    this.#uplinks = settings.mode === "nat" ? new Uplinks(range, this.#host.id) : undefined;
    const also = openings.length > 0 ? ` and ${settings.allow?.join(", ")}` : "";
    this.summary = this.#uplinks
      ? `Guests reach the internet${also}, through NAT from ${toCidr(range)}.`
      : "Guests have no network.";
  }

  static async open(options: NetworkOptions): Promise<Network> {
    const network = new Network(options);
    await mkdir(options.directory, { recursive: true, mode: 0o700 });
    const left = await network.#findLeftLinks();
    try {
      if (network.#uplinks) await network.#start();
      await network.#adopt(left);
      // A host that cannot make a link should say so now, and not at the first create.
      if (network.#uplinks?.isFull === false) network.#spares.push(await network.#makeSlot());
    } catch (error) {
      await network.#close(left.size > 0).catch(() => {});
      throw network.#explain(error);
    }
    if (network.#uplinks) network.#refill();
    return network;
  }

  /** The links that earlier servers left, by machine. Each needs `apply` again, or disposal. */
  adopt(): Map<string, NetworkLink> {
    return new Map(this.#links);
  }

  async take(machineId: string): Promise<NetworkLink> {
    await using undo = new AsyncDisposableStack();
    try {
      const slot = this.#spares.shift() ?? (await this.#making(() => this.#spares.shift() ?? this.#makeSlot()));
      const link = undo.use(this.#own(machineId, slot));
      writeLinkRecord(slot.namespace, { machineId, hostAddress: slot.uplink?.hostAddress });
      this.#refill();
      undo.move();
      return link;
    } catch (error) {
      throw this.#explain(error);
    }
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.#close(this.#links.size > 0);
  }

  async #close(linksRemain: boolean): Promise<void> {
    await this.#background[Symbol.asyncDispose]();
    await Promise.all([...this.#links.values()].map((link) => link.release()));
    await Promise.all(this.#spares.splice(0).map((slot) => new NetworkLink(slot)[Symbol.asyncDispose]()));
    if (!linksRemain) await this.#host.tearDown();
  }

  async #start(): Promise<void> {
    const findHostAddresses = async (): Promise<void> => {
      const hostAddresses = await this.#host.addresses();
      this.#surroundings.permitted = this.#perimeter.permitted(hostAddresses);
      this.#surroundings.permittedForDns = this.#perimeter.permitted(hostAddresses, DNS_PORT);
    };
    const findNameServers = (): void => {
      this.#surroundings.nameServers = this.#chosenNameServers.length > 0 ? this.#chosenNameServers : hostNameServers();
    };
    await this.#host.setUp(this.#perimeter);
    await findHostAddresses();
    findNameServers();
    this.#background.every(REVIEW_MS, "review the host's network", async () => {
      await this.#host.review(this.#perimeter);
      findNameServers();
    });
    this.#background.every(SLOW_REVIEW_MS, "list the host's addresses", findHostAddresses);
    const cidr = toCidr(this.#perimeter.range);
    this.#background.every(SLOW_REVIEW_MS, "review iptables", () => this.#host.passThroughIptables(cidr));
  }

  /** Removes spares, and whatever a kill or the host's restart has left half there. */
  async #findLeftLinks(): Promise<Map<NetworkNamespace, LinkRecord>> {
    const left = new Map<NetworkNamespace, LinkRecord>();
    for (const name of (await namesIn(this.#directory)).filter((name) => ID_PATTERN.test(name))) {
      const namespace = new NetworkNamespace(join(this.#directory, name));
      const record = await readLinkRecord(namespace);
      if (record && (await isGuestNamespace(namespace))) left.set(namespace, record);
      else await removeLink(namespace);
    }
    return left;
  }

  /** With the network off, as for `varve stop`, links stay as they are. With it on, each has an uplink within the range. */
  async #adopt(left: ReadonlyMap<NetworkNamespace, LinkRecord>): Promise<void> {
    const connected = new Set<NetworkNamespace>();
    for (const [namespace, { hostAddress }] of left) {
      if (hostAddress !== undefined && (await this.#uplinks?.adopt(hostAddress))) connected.add(namespace);
    }
    for (const [namespace, record] of left) {
      let { machineId, hostAddress } = record;
      if (this.#uplinks && !connected.has(namespace)) {
        hostAddress = await this.#uplinks.connect(namespace, false);
        writeLinkRecord(namespace, { machineId, hostAddress });
      }
      this.#own(machineId, this.#slotOf(namespace, hostAddress, "adopted"));
    }
  }

  async #makeSlot(): Promise<Slot> {
    await using undo = new AsyncDisposableStack();
    const namespace = undo.adopt(await createGuestNamespace(join(this.#directory, newId())), removeLink);
    const hostAddress = await this.#uplinks?.connect(namespace, true);
    undo.defer(() => this.#free(hostAddress));
    const slot = this.#slotOf(namespace, hostAddress, "new");
    undo.move();
    return slot;
  }

  #slotOf(namespace: NetworkNamespace, hostAddress: number | undefined, origin: "new" | "adopted"): Slot {
    if (hostAddress === undefined) return { namespace };
    return { namespace, uplink: { hostAddress, gate: new Gate(namespace, this.#surroundings, origin) } };
  }

  #own(machineId: string, slot: Slot): NetworkLink {
    const link = new NetworkLink(slot, {
      before: async () => {
        if (!slot.uplink) return;
        await this.#uplinks?.forgetFlows(slot.uplink.hostAddress).catch((error: unknown) => {
          this.#surroundings.logger.warn(`Could not clear an ended VM's flows from the host: ${messageOf(error)}`);
        });
      },
      after: () => {
        this.#links.delete(machineId);
        this.#free(slot.uplink?.hostAddress);
      },
    });
    this.#links.set(machineId, link);
    return link;
  }

  #free(hostAddress: number | undefined): void {
    if (hostAddress !== undefined) this.#uplinks?.free(hostAddress);
  }

  #refill(): void {
    if (this.#isRefilling) return;
    this.#isRefilling = true;
    const wanted = (): boolean => this.#spares.length < SPARE_SLOTS && !this.#uplinks?.isFull;
    this.#background.run("prepare a network link", async () => {
      try {
        while (wanted()) {
          await this.#background.sleep(REFILL_DELAY_MS[this.#spares.length > SPARE_SLOTS / 2 ? "ample" : "scarce"]);
          await this.#making(async () => wanted() && this.#spares.push(await this.#makeSlot()));
        }
      } finally {
        this.#isRefilling = false;
      }
    });
  }

  #explain(cause: unknown): unknown {
    if (cause instanceof RuntimeError || !codeOf(cause)) return cause;
    const message = messageOf(cause);
    // The kernel gives ENOSPC for too many namespaces or mounts too.
    const full = !message.endsWith("unshare") && storageFull(cause, this.#directory);
    if (full) return full;
    const mend = message.endsWith("libnftables")
      ? "Run 'apt-get install nftables', or start with --network none."
      : message.endsWith("/dev/net/tun")
        ? "Run 'modprobe tun', or give the container that device."
        : "The server needs root, a writable /proc/sys/net, and a kernel with network namespaces, veth and nftables. Without the last two, start it with --network none.";
    return new RuntimeError("HOST_UNFIT", `Cannot set up guests' network. ${message}. ${mend}`, { cause });
  }
}
