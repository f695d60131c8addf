import type { Runtime } from "@varve/runtime";
import type { FastifyInstance } from "fastify";
import { z } from "zod";
import { idParameter, pageFields, pageToken, reference } from "./requests.ts";
import { snapshotView } from "./views.ts";

const createSchema = z.object({ name: reference.nullish(), memory: z.boolean().nullish() });
const listSchema = z.object({ ...pageFields, sandboxID: z.string().optional(), name: z.string().optional() });

export function addSnapshotRoutes(app: FastifyInstance, { sandboxes, snapshots }: Runtime): void {
  app.post("/sandboxes/:id/snapshots", async (request, reply) => {
    const { name, memory } = createSchema.parse(request.body ?? {});
    const options = { name: name ?? undefined, memory: memory ?? true };
    return reply.code(201).send(snapshotView(await sandboxes.snapshot(idParameter.parse(request.params).id, options)));
  });

  for (const [path, kind] of [
    ["/snapshots", "snapshot"],
    ["/varve/templates", "template"],
  ] as const) {
    app.get(path, async (request, reply) => {
      const { limit, nextToken, sandboxID: sandboxId, name } = listSchema.parse(request.query);
      const before = nextToken && { createdAt: nextToken.time, id: nextToken.id };
      const found = await snapshots.list({ kind, sandboxId, name, before, limit: limit + 1 });
      if (found.length > limit)
        reply.header("X-Next-Token", pageToken(found[limit - 1].createdAt, found[limit - 1].id));
      return found.slice(0, limit).map(snapshotView);
    });
  }

  app.get("/snapshots/:id", async (request) => snapshotView(await snapshots.get(idParameter.parse(request.params).id)));

  app.get("/templates/aliases/:id", async (request) => {
    const { id } = await snapshots.get(idParameter.parse(request.params).id);
    return { templateID: id, public: false };
  });

  app.delete("/templates/:id", async (request, reply) => {
    await snapshots.delete(idParameter.parse(request.params).id);
    return reply.code(204).send();
  });
}
