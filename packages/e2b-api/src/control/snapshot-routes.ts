import { z } from "zod";
import { teamFilter } from "../keys/caller.ts";
import { claimName, meaningsOf, usableTemplate } from "../keys/names.ts";
import { ownSandbox } from "../keys/sandboxes.ts";
import type { Api, RouteContext } from "./api.ts";
import { pausedAsNotFound } from "./errors.ts";
import { pageFields, pageToken, reference, sandboxParameter } from "./requests.ts";
import { snapshotSchema, snapshotView } from "./views.ts";

export function addSnapshotRoutes(api: Api, { runtime: { sandboxes, snapshots } }: RouteContext): void {
  api.post(
    "/sandboxes/:sandboxID/snapshots",
    {
      schema: {
        summary: "Take a snapshot of a running sandbox",
        params: sandboxParameter,
        body: z.object({ name: reference.nullish(), memory: z.boolean().nullish() }),
        response: { 201: snapshotSchema },
      },
    },
    async (request, reply) => {
      const { name, memory } = request.body;
      const { id, team } = await ownSandbox(sandboxes, request);
      const options = {
        name: name ? claimName(snapshots, request.caller, team, name) : undefined,
        memory: memory ?? true,
      };
      return reply.code(201).send(snapshotView(await sandboxes.snapshot(id, options).catch(pausedAsNotFound)));
    },
  );

  const querystring = z.object({ ...pageFields, sandboxID: z.string().optional(), name: z.string().optional() });
  for (const [path, kind] of [
    ["/snapshots", "snapshot"],
    ["/varve/templates", "template"],
  ] as const) {
    const schema = { summary: `List a page of ${kind}s`, querystring, response: { 200: z.array(snapshotSchema) } };
    api.get(path, { schema }, async ({ query: { limit, nextToken, sandboxID, name }, caller }, reply) => {
      const before = nextToken && { createdAt: nextToken.time, id: nextToken.id };
      const query = { kind, team: teamFilter(caller), sandboxId: sandboxID || undefined, before, limit: limit + 1 };
      for (const meaning of name ? meaningsOf(caller, name) : [undefined]) {
        const found = await snapshots.list({ ...query, name: meaning });
        if (found.length > limit)
          reply.header("x-next-token", pageToken(found[limit - 1].createdAt, found[limit - 1].id));
        if (found.length > 0) return found.slice(0, limit).map(snapshotView);
      }
      return [];
    });
  }

  api.get(
    "/snapshots/:snapshotID",
    {
      schema: {
        summary: "Describe a snapshot or a template",
        params: z.object({ snapshotID: z.string() }),
        response: { 200: snapshotSchema },
      },
    },
    async ({ params, caller }) => snapshotView(await usableTemplate(snapshots, caller, params.snapshotID)),
  );
}
