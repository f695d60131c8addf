// What a node does for gateways.
import { setTimeout as sleep } from "node:timers/promises";
import {
  type ClusterLink,
  type ClusterNode,
  callerOf,
  HttpError,
  Keyring,
  type KeyStore,
  meaningsOf,
  SandboxHttpError,
  SignedUrl,
  splitUrl,
} from "@varve/e2b-api/internal";
import type { Runtime } from "@varve/runtime";
import type { z } from "zod";
import type { Etcd } from "../etcd/etcd.ts";
import type { NodeClient } from "../node/calls.ts";
import { LOADS, type Load, MEMBERS, NODES, type NodeRecord } from "../records.ts";
import type { GATEWAY_CALLS } from "./calls.ts";
import { EtcdRequestClaims } from "./request-claims.ts";

const GRANT_WAIT_MS = 2000;
const GRANT_POLL_MS = 5;
const STATUS_MS = 3000;

type Calls = typeof GATEWAY_CALLS;
type Handlers = {
  readonly [Name in keyof Calls]: (request: z.infer<Calls[Name]["request"]>) => Promise<z.infer<Calls[Name]["answer"]>>;
};

export function gatewayHandlers(runtime: Runtime, keys: KeyStore, serverKey: string): Handlers {
  const keyring = new Keyring(keys, serverKey);
  return {
    async caller({ key, team }) {
      try {
        return { team: (await callerOf({ "x-api-key": key, "x-team-id": team }, keyring)).team };
      } catch (error) {
        if (error instanceof HttpError) return {};
        throw error;
      }
    },
    async grant({ key = "", team = "", awaited }) {
      const stateNow = (): string => {
        const { sandboxes, cpuCount, memoryMiB } = keys.quotas.get(team) ?? {};
        return JSON.stringify([keys.keys.has(key), sandboxes, cpuCount, memoryMiB]);
      };
      const deadline = Date.now() + GRANT_WAIT_MS;
      while (awaited !== undefined && stateNow() !== awaited && Date.now() < deadline) await sleep(GRANT_POLL_MS);
      return { state: stateNow() };
    },
    async origin({ template, team }) {
      for (const meaning of meaningsOf({ team, admin: false }, template)) {
        const needs = await runtime.cluster.needsOfTemplate(meaning);
        if (needs) return { needs, published: runtime.snapshots.known(meaning)?.safety.published ?? true };
      }
      return { published: false };
    },
    publish: ({ snapshot }) => runtime.cluster.share(snapshot).then(() => ({})),
    refresh: () => runtime.cluster.refresh().then(() => ({})),
    async signer({ method, url }) {
      try {
        return { sandbox: new SignedUrl(method, splitUrl(url).query).findSigner(runtime.sandboxes).id };
      } catch (error) {
        if (error instanceof SandboxHttpError) return {};
        throw error;
      }
    },
    volume: async (volume) => ({ node: await runtime.volumes.serverOf(volume) }),
  };
}

export interface LinkParts {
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
