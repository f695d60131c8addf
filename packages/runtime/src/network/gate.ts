import type { NetworkNamespace } from "@varve/native";
import { messageOf } from "@varve/native/portable";
import type { Logger } from "pino";
import { DnsListener } from "./dns/listener.ts";
import { DNS_PORT, encodeReply, type Query, RCODE, rcodeOf, screenAddresses } from "./dns/messages.ts";
import { forward, type NameServer, type Transport } from "./dns/upstream.ts";
import { Filter } from "./filter.ts";
import { type NetworkPolicy, type ResolvedNames, Rules } from "./policy.ts";
import { includes, type Range, toNumber } from "./ranges.ts";
import { Resolutions } from "./resolutions.ts";

/** What E2B's guests ask, so programs that were made for them may have it built in. */
const USUAL_NAME_SERVER = "8.8.8.8";
const UNSUPPORTED_TYPES = ["ANY", "AXFR", "IXFR"];

/** What all gates of a server share. The server keeps it current. */
export interface Surroundings {
  /** All that the operator lets a guest reach. */
  permitted: readonly Range[];
  permittedForDns: readonly Range[];
  nameServers: readonly NameServer[];
  readonly logger: Logger;
}

/** Enforces one guest's policy: in its namespace's rules, and as its name server, which opens the addresses that it gives. */
export class Gate implements AsyncDisposable {
  readonly #namespace: NetworkNamespace;
  readonly #surroundings: Surroundings;
  readonly #filter: Filter;
  readonly #resolutions: Resolutions;
  readonly #isAdopted: boolean;
  #listener: DnsListener | undefined;
  #rules: Rules | undefined;
  #saveHasFailed = false;

  /** An adopted guest's queries go unanswered until `apply`, so that it repeats them. A new one's are refused. */
  constructor(namespace: NetworkNamespace, surroundings: Surroundings, origin: "new" | "adopted") {
    this.#namespace = namespace;
    this.#surroundings = surroundings;
    this.#resolutions = new Resolutions(`${namespace.path}.resolved`);
    this.#isAdopted = origin === "adopted";
    if (this.#isAdopted) this.#resolutions.load();
    using undo = new DisposableStack();
    if (!this.#isAdopted) undo.use(this.#listen());
    this.#filter = new Filter(namespace);
    undo.move();
  }

  apply(policy: NetworkPolicy, resolved: ResolvedNames): void {
    const rules = new Rules(policy, this.#surroundings.permitted);
    const resolvers = new Set((rules.hasDomains ? [USUAL_NAME_SERVER, ...rules.dnsServers] : []).map(toNumber));
    this.#listen();
    // What the last server noted is newer.
    if (!this.#isAdopted) this.#resolutions.add(resolved);
    try {
      this.#judgeResolutions(rules);
      this.#filter.replace({ reachable: rules.reachable, resolvers, resolved: this.#resolutions.addresses() });
    } catch (error) {
      this.#judgeResolutions(this.#rules);
      throw error;
    }
    this.#rules = rules;
    this.#save();
  }

  resolved(): ResolvedNames {
    return this.#resolutions.names();
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#listener?.[Symbol.dispose]();
    await this.#filter[Symbol.asyncDispose]();
  }

  #judgeResolutions(rules: Rules | undefined): void {
    const { permitted } = this.#surroundings;
    this.#resolutions.judge({
      lists: (name) => rules?.lists(name) ?? false,
      permits: (address) => includes(permitted, address),
    });
  }

  #listen(): DnsListener {
    this.#listener ??= new DnsListener(this.#namespace, (query, transport, stop) =>
      this.#answer(query, transport, stop).catch((error: unknown) => {
        if (!stop.aborted) this.#surroundings.logger.warn(`Could not answer a guest's DNS query: ${messageOf(error)}`);
        return encodeReply(query, RCODE.serverFailure);
      }),
    );
    return this.#listener;
  }

  async #answer(query: Query, transport: Transport, stop: AbortSignal): Promise<Buffer> {
    const type: string = query.question.type;
    if (!this.#rules) return encodeReply(query, RCODE.refused);
    if (!this.#rules.resolves(query.name)) return encodeReply(query, RCODE.noSuchName);
    if (UNSUPPORTED_TYPES.includes(type)) return encodeReply(query, RCODE.notImplemented);
    const forwarded = await forward(query, transport, this.#nameServers(this.#rules), stop);
    stop.throwIfAborted();
    // The link carries no IPv6. Answering without asking would make an outage look like a name with no address.
    if (type === "AAAA") return encodeReply(query, rcodeOf(forwarded));
    if (type !== "A") return forwarded;
    // Names of the guest's own loopback are common in development. Other private addresses would map the host's network.
    const keeps = (address: string): boolean =>
      address.startsWith("127.") || includes(this.#surroundings.permitted, toNumber(address));
    const { reply, addresses } = screenAddresses(forwarded, query, keeps);
    const added = this.#resolutions.add(addresses.map((address) => [query.name, address]));
    if (this.#rules.hasDomains) this.#filter.setResolved(this.#resolutions.addresses());
    if (added.length > 0) this.#save(added);
    return reply;
  }

  /** The server asks a tenant's name servers in the guest's stead, and so only those that the guest itself may reach. */
  #nameServers({ dnsServers }: Rules): readonly NameServer[] {
    const { permittedForDns, nameServers } = this.#surroundings;
    if (dnsServers.length === 0) return nameServers;
    const reachable = dnsServers.filter((host) => includes(permittedForDns, toNumber(host)));
    return reachable.map((host) => ({ host, port: DNS_PORT }));
  }

  /** On a full disk, only a restart would forget the addresses. */
  #save(added?: ResolvedNames): void {
    try {
      this.#resolutions.save(added);
    } catch (error) {
      if (!this.#saveHasFailed) this.#surroundings.logger.warn(`Could not note a guest's names: ${messageOf(error)}`);
      this.#saveHasFailed = true;
    }
  }
}
