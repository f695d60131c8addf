// A cluster's nodes. Any of them answers for all.
import { hostname } from "node:os";
import type { Runtime } from "@varve/runtime";
import { z } from "zod";
import { type Api, noContent, type RouteContext } from "./api.ts";
import { type ClusterNode, clusterNodeSchema } from "./cluster.ts";
import { HttpError } from "./errors.ts";

function alone(runtime: Runtime): ClusterNode {
  const { id: nodeID, running, starting, paused, memory } = runtime.node();
  return {
    nodeID,
    name: hostname(),
    status: "ready",
    labels: {},
    sandboxes: { running, starting, paused },
    memory: { totalBytes: memory.totalBytes, availableBytes: memory.availableBytes },
  };
}

function nodeNamed(nodes: readonly ClusterNode[], reference: string): ClusterNode {
  const byId = nodes.find(({ nodeID }) => nodeID === reference);
  const matches = byId ? [byId] : nodes.filter(({ name }) => name === reference);
  if (matches.length === 1) return matches[0];
  if (matches.length > 1) throw new HttpError(409, `${matches.length} nodes have that name. Give the ID of one.`);
  throw new HttpError(404, "No node has that ID or name. See 'varve node ls'.");
}

export function addClusterRoutes(api: Api, { runtime, cluster }: RouteContext): void {
  const config = { access: "admin" } as const;
  const nodes = async (): Promise<ClusterNode[]> => cluster?.nodes() ?? [alone(runtime)];
  const params = z.object({ nodeID: z.string().describe("Its ID or its name") });

  api.get(
    "/varve/nodes",
    { config, schema: { summary: "List the cluster's nodes", response: { 200: z.array(clusterNodeSchema) } } },
    nodes,
  );

  for (const [method, summary] of [
    ["PUT", "Give a node no new sandboxes, and move those that it has"],
    ["DELETE", "Let a node take sandboxes again"],
  ] as const) {
    api.route({
      method,
      url: "/varve/nodes/:nodeID/drain",
      config,
      schema: { summary, params, response: { 204: noContent } },
      async handler(request, reply) {
        const node = nodeNamed(await nodes(), request.params.nodeID);
        if (!cluster) throw new HttpError(409, "This server is in no cluster, so its sandboxes have nowhere to go.");
        await cluster.setDraining(node, method === "PUT");
        return reply.code(204).send();
      },
    });
  }
}
