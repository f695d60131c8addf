import { within } from "@varve/runtime/internal";
import { Etcd, etcdUnavailable } from "../etcd/etcd.ts";
import { Mirror } from "../etcd/mirror.ts";
import type { EtcdSettings } from "../etcd/settings.ts";
import { BINDINGS, type Binding, LAYERS, LOADS, MEMBERS, type Member, NODES, type NodeRecord } from "../records.ts";
import type { Placer } from "./placement.ts";
import type { Discovery, KnownNode } from "./scheduler.ts";

const FIRST_LISTING_MS = 3000;
/** After this a look-up goes by memory. */
const LOOK_UP_MS = 1000;

/** Knows the nodes that hold a lease in etcd. While etcd is down it goes by what it last saw. */
export class LeaseDiscovery implements Discovery {
  readonly #resources = new AsyncDisposableStack();
  readonly #etcd: Etcd;
  readonly #nodes: Mirror<NodeRecord>;
  readonly #members: Mirror<Member>;
  readonly #bindings: Mirror<Binding>;
  /** A member without a lease may still answer for its sandboxes. */
  readonly #urls = new Map<string, string>();
  #listing: Promise<unknown> | undefined;

  constructor(settings: EtcdSettings, placer: Placer) {
    const resources = this.#resources;
    const etcd = resources.use(new Etcd(settings));
    this.#etcd = etcd;
    const loads = resources.use(new Mirror(etcd, LOADS, { onChange: (id, load) => load && placer.setLoad(id, load) }));
    const layers = resources.use(
      new Mirror(etcd, LAYERS, { onChange: (id, value) => placer.setLayers(id, value?.summary ?? "") }),
    );
    const onNode = (id: string, node: NodeRecord | undefined): void => {
      if (!node) {
        placer.delete(id);
        return;
      }
      this.#urls.set(id, node.url);
      placer.setNode(node);
      // Their watches may have been quicker.
      const load = loads.values.get(id);
      if (load) placer.setLoad(id, load);
      placer.setLayers(id, layers.values.get(id)?.summary ?? "");
    };
    this.#nodes = resources.use(new Mirror(etcd, NODES, { onChange: onNode }));
    this.#members = resources.use(
      new Mirror(etcd, MEMBERS, { onChange: (id, member) => member ?? this.#urls.delete(id) }),
    );
    this.#bindings = resources.use(new Mirror(etcd, BINDINGS));
    this.#listing = Promise.all([loads, layers, this.#nodes, this.#members].map(({ ready }) => ready)).then(() => {
      this.#listing = undefined;
    });
  }

  async ready(): Promise<void> {
    if (this.#listing) await within(FIRST_LISTING_MS, this.#listing, etcdUnavailable);
  }

  async nodes(): Promise<KnownNode[]> {
    await this.ready();
    const [nodes, members] = [this.#nodes.values, this.#members.values];
    return [...new Set([...nodes.keys(), ...members.keys()])].map((id) => {
      const [node, member] = [nodes.get(id), members.get(id)];
      const [name, fenced] = [node?.name ?? member?.name ?? id, !node && member?.fenced === true];
      return {
        id,
        name,
        url: node?.url ?? this.#urls.get(id),
        alive: !!node,
        draining: node?.draining ?? false,
        fenced,
      };
    });
  }

  /** Asks etcd, as the watch may lag behind a sandbox that has just been made or moved. */
  async lookUp(id: string): Promise<Binding | undefined> {
    const remembered = this.#bindings.values.get(id);
    if (remembered && !this.#etcd.reachable) return remembered;
    try {
      const asked = this.#etcd.get(BINDINGS, id);
      return (await (remembered ? within(LOOK_UP_MS, asked, etcdUnavailable) : asked))?.value;
    } catch (error) {
      if (remembered) return remembered;
      throw error;
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#resources.disposeAsync();
  }
}
