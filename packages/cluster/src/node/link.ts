// What a node's API needs of the cluster: its nodes, their drains, and idempotency keys.
import { type ClusterLink, type ClusterNode, HttpError } from "@varve/e2b-api/internal";
import type { NodeClient } from "../calls.ts";
import type { Etcd } from "../etcd/etcd.ts";
import { LOADS, type Load, MEMBERS, NODES, type NodeRecord } from "../records.ts";
import { EtcdRequestClaims } from "./request-claims.ts";

const STATUS_MS = 3000;

interface LinkParts {
  readonly nodeId: string;
  readonly etcd: Etcd;
  readonly client: NodeClient;
  isToken(given: unknown): boolean;
  isDraining(): boolean;
}

function viewOf({ id, name, url, labels, vmm }: NodeRecord, load: Load | undefined): Omit<ClusterNode, "status"> {
  return {
    ...{ nodeID: id, name, url, labels },
    vmm: `${vmm.name} ${vmm.version} (${vmm.accelerator})`,
    sandboxes: load && { running: load.running, starting: load.starting, paused: load.paused },
    memory: load && { totalBytes: load.totalBytes, availableBytes: load.availableBytes },
  };
}

async function listNodes({ etcd, client }: LinkParts): Promise<ClusterNode[]> {
  const [members, nodes, loads] = await Promise.all([etcd.list(MEMBERS), etcd.list(NODES), etcd.list(LOADS)]);
  const nodeOf = new Map(nodes.entries.map(({ key, value }) => [key, value]));
  const loadOf = new Map(loads.entries.map(({ key, value }) => [key, value]));
  const views = members.entries.map(async ({ key: nodeID, value: { name, fenced } }): Promise<ClusterNode> => {
    const node = nodeOf.get(nodeID);
    if (!node || fenced) return { nodeID, name, labels: {}, status: fenced ? "fenced" : "unreachable" };
    const written = viewOf(node, loadOf.get(nodeID));
    if (!node.draining) return { ...written, status: "ready" };
    // "Drained" lets an operator stop the node, so it rests on the node's own word of this moment.
    const now = await client.call(node.url, "status", {}, STATUS_MS).catch(() => undefined);
    if (!now) return { ...written, status: "unreachable" };
    const left = now.load.running + now.load.starting + now.load.paused;
    const status = !now.node.draining ? "ready" : left > 0 || now.problem ? "draining" : "drained";
    return { ...viewOf(now.node, now.load), status, problem: now.problem };
  });
  return (await Promise.all(views)).sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
}

export function clusterLink(parts: LinkParts): ClusterLink {
  const { nodeId, etcd, client, isToken, isDraining } = parts;
  return {
    requests: new EtcdRequestClaims(etcd, nodeId),
    isToken,
    isDraining,
    nodes: () => listNodes(parts),
    async setDraining({ name, url, status }, draining) {
      if (url === undefined) throw new HttpError(409, `The node ${name} is ${status}. Wait until it is back.`);
      await client.call(url, "drain", { draining });
    },
  };
}
