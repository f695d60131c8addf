// All that a server changes in the host's own namespace, but for its veths: a route, a table, and forwarding.

import { createHash } from "node:crypto";
import { readFile, readlink, rename, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { NetworkNamespace } from "@varve/native";
import { ifExists, messageOf } from "@varve/native/portable";
import type { Logger } from "pino";
import { z } from "zod";
import { RuntimeError } from "../errors.ts";
import { hostTable, INTERFACE_PREFIX, tableName } from "./host-table.ts";
import { tolerating } from "./netlink.ts";
import { findObstacles, passThroughIptables } from "./other-firewalls.ts";
import { block, overlap, prefixOf, type Range, subtract, toCidr } from "./ranges.ts";
import { readRecord } from "./records.ts";
import { type Route, Routing } from "./routing.ts";
import { type Perimeter, PRIVATE } from "./settings.ts";

const FORWARDING = "ipv4/ip_forward";
/** A VPN splits the default route into such large parts. */
const CLASH_PREFIX_MIN = 8;

const recordSchema = z.object({
  version: z.literal(1),
  /** The boot and the namespace in which the changes were made. They are gone in any other. */
  place: z.string(),
  /** The interfaces that the host had when the server turned forwarding on, if it did. */
  unrouted: z.array(z.int()),
});

async function currentPlace(): Promise<string> {
  const bootId = await readFile("/proc/sys/kernel/random/boot_id", "utf8");
  return `${bootId.trim()} ${await readlink("/proc/self/ns/net")}`;
}

function suggestRange(size: Range, taken: readonly Range[]): string {
  const prefix = prefixOf(size);
  for (const free of subtract(PRIVATE, taken)) {
    const candidate = block(free.last - (size.last - size.first), prefix);
    if (candidate.first >= free.first) return `, such as ${toCidr(candidate)}`;
  }
  return "";
}

export class HostNetwork {
  /** Names the server's table, and marks its route and its veths. */
  readonly id: number;
  readonly #namespace = new NetworkNamespace();
  readonly #recordPath: string;
  readonly #logger: Logger;
  #lastReport = "";
  #unrouted: readonly number[] = [];
  #wasForwarding = true;

  constructor(directory: string, logger: Logger) {
    this.id = (createHash("sha256").update(directory).digest().readUInt32BE() >>> 1) | 1;
    this.#recordPath = join(directory, "host.json");
    this.#logger = logger;
  }

  /** It may be repeated, also with another perimeter. */
  async setUp(perimeter: Perimeter): Promise<void> {
    await using routing = new Routing(this.#namespace);
    this.#unrouted = await this.#noteChanges(routing);
    await this.#claim(routing, perimeter.range);
    await this.#namespace.nftables(hostTable(this.id, perimeter, this.#unrouted));
    if (!(await this.#forwards())) {
      await this.#namespace.configure(FORWARDING, 1);
      this.#logger.info(
        "Turned on net.ipv4.ip_forward. The host still forwards nothing between its present interfaces.",
      );
    }
    await this.#passOtherFirewalls(perimeter);
  }

  /** The host's own addresses, and other servers' ranges. */
  async addresses(): Promise<Range[]> {
    await using routing = new Routing(this.#namespace);
    const routes = await routing.routes();
    return routes.filter(({ isLocal, claimant }) => isLocal || claimant !== undefined).map(({ range }) => range);
  }

  /**
   * A firewall that reloads may flush every table, so this puts the server's back, whatever routes have come since.
   * Forwarding may have been turned off on purpose, so that is only reported.
   */
  async review(perimeter: Perimeter): Promise<void> {
    const listing = this.#namespace.nftables(`list chain inet ${tableName(this.id)} input`);
    if (!(await tolerating(["NFT_REFUSED"], listing))?.includes("drop")) {
      this.#logger.warn("Something has removed the server's nftables rules. Putting them back.");
      await this.#namespace.nftables(hostTable(this.id, perimeter, this.#unrouted));
      await this.#passOtherFirewalls(perimeter);
    }
    const forwards = await this.#forwards();
    if (this.#wasForwarding && !forwards) {
      this.#logger.warn(
        "Something has turned off forwarding, which cuts guests off. Run: sysctl net.ipv4.ip_forward=1",
      );
    }
    this.#wasForwarding = forwards;
  }

  /** It may be repeated, since such a firewall can come up at any time. It reports only what is news. */
  async passThroughIptables(cidr: string | undefined): Promise<boolean> {
    const report = (level: "info" | "warn", text: string): void => {
      if (text !== this.#lastReport) this.#logger[level](text);
      this.#lastReport = text;
    };
    try {
      const needed = await passThroughIptables(tableName(this.id), cidr);
      if (needed) report("info", `iptables drops forwarded packets by default. Added two rules for ${cidr}.`);
      return needed;
    } catch (error) {
      report("warn", `Could not check iptables' FORWARD chain: ${messageOf(error).trim()}`);
      return false;
    }
  }

  /** Undoes what any server of this directory has set up here. If none has, it touches nothing. */
  async tearDown(): Promise<void> {
    const record = await readRecord(this.#recordPath, recordSchema);
    if (record?.place !== (await currentPlace())) return;
    await using routing = new Routing(this.#namespace);
    await routing.remove(this.id);
    const claims = (await routing.routes()).filter(({ claimant }) => claimant !== undefined);
    // Whatever has brought a new interface since, as Docker does, may count on forwarding.
    const unchanged = (await routing.interfaces()).every(({ index }) => record.unrouted.includes(index));
    if (unchanged && claims.every(({ claimant }) => claimant === this.id) && (await this.#forwards())) {
      await this.#namespace.configure(FORWARDING, 0);
    }
    await this.passThroughIptables(undefined);
    await tolerating(["NFT_REFUSED", "ENOENT"], this.#namespace.nftables(`delete table inet ${tableName(this.id)}`));
    for (const { range, claimant } of claims) if (claimant === this.id) await routing.unclaim(range, this.id);
    await rm(this.#recordPath);
  }

  async #passOtherFirewalls({ range }: Perimeter): Promise<void> {
    const cidr = toCidr(range);
    const handled = await this.passThroughIptables(cidr);
    for (const warning of await findObstacles(cidr, handled)) this.#logger.warn(warning);
  }

  async #forwards(): Promise<boolean> {
    return (await ifExists(readFile(`/proc/sys/net/${FORWARDING}`, "utf8")))?.trim() === "1";
  }

  /** Comes before any change, so that a server that is killed leaves none that the next would not undo. */
  async #noteChanges(routing: Routing): Promise<number[]> {
    const place = await currentPlace();
    const record = await readRecord(this.#recordPath, recordSchema);
    const forwards = await this.#forwards();
    if (record?.place === place && forwards) return record.unrouted;
    const interfaces = forwards ? [] : await routing.interfaces();
    const unrouted = interfaces.filter(({ name }) => !name.startsWith(INTERFACE_PREFIX)).map(({ index }) => index);
    await writeFile(`${this.#recordPath}.new`, JSON.stringify({ version: 1, place, unrouted }));
    await rename(`${this.#recordPath}.new`, this.#recordPath);
    return unrouted;
  }

  async #claim(routing: Routing, range: Range): Promise<void> {
    await this.#refuseClash(routing, range);
    await routing.claim(range, this.id);
    // Of two servers that start at once, at least one sees the other now.
    const own = await this.#refuseClash(routing, range);
    for (const old of own) if (toCidr(old.range) !== toCidr(range)) await routing.unclaim(old.range, this.id);
  }

  /** Gives this server's claims. */
  async #refuseClash(routing: Routing, range: Range): Promise<Route[]> {
    const interfaces = new Map((await routing.interfaces()).map((found) => [found.index, found]));
    const routes = await routing.routes();
    const others = routes.filter(
      ({ claimant, device }) => claimant !== this.id && interfaces.get(device ?? 0)?.group !== this.id,
    );
    const specific = others.filter((route) => prefixOf(route.range) >= CLASH_PREFIX_MIN);
    const clashes = specific.filter((route) => overlap(route.range, range));
    const clash = clashes.find(({ claimant }) => claimant !== undefined) ?? clashes.at(0);
    if (!clash) return routes.filter(({ claimant }) => claimant === this.id);
    const [theirs, device] = [toCidr(clash.range), interfaces.get(clash.device ?? 0)?.name];
    const taken = specific.map((route) => route.range);
    const mend = `Choose another with --network-range${suggestRange(range, taken)}.`;
    throw new RuntimeError(
      "HOST_UNFIT",
      clash.claimant === undefined
        ? `The sandboxes' range ${toCidr(range)} clashes with the host's route to ${theirs}${device ? ` on ${device}` : ""}. ${mend}`
        : `The sandboxes' range ${toCidr(range)} clashes with ${theirs}, which another Varve server holds. ${mend} Or end that server with 'varve stop'; if its data directory is gone, run: ip route del ${theirs} metric ${clash.claimant}; nft delete table inet ${tableName(clash.claimant)}`,
    );
  }
}
