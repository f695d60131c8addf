import { z } from "zod";
import type { Api, RouteContext } from "../control/api.ts";
import { HttpError, movedTo } from "../control/errors.ts";
import { reference } from "../control/requests.ts";
import { startingPoint } from "../keys/names.ts";
import { imageName, secret } from "./plans.ts";

const requestSchema = z
  .object({
    image: imageName.optional(),
    login: z.object({ username: secret, password: secret }).optional(),
    template: reference.optional(),
    nodeID: z.string().max(256).optional().describe("Its ID or its name. By default the node that is asked"),
  })
  .refine(({ image, template }) => image ?? template, "Give an image, a template or both");

export function addWarmRoutes(api: Api, { runtime, cluster }: RouteContext): void {
  api.post(
    "/varve/warm",
    {
      config: { access: "admin" },
      schema: {
        summary: "Fetch an image and a template into a node's cache. After 45 s it answers 503, and goes on",
        body: requestSchema,
        response: { 200: z.object({ nodeID: z.string(), layers: z.int(), bytes: z.int() }) },
      },
    },
    async ({ caller, body }) => {
      const { id } = runtime.node();
      if (body.nodeID !== undefined && body.nodeID !== id) {
        const node = (await cluster?.nodes())?.find(({ nodeID, name }) => [nodeID, name].includes(body.nodeID ?? ""));
        if (!node) throw new HttpError(404, "No node has that ID or name. See 'varve node ls'.");
        if (node.nodeID !== id) throw movedTo(node.nodeID);
      }
      const template = body.template && (await startingPoint(runtime.snapshots, caller, body.template));
      const login = body.login && ({ type: "registry", ...body.login } as const);
      return { nodeID: id, ...(await runtime.snapshots.layers.warm({ image: body.image, login, template })) };
    },
  );
}
