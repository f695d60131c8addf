import { type Runtime, type SandboxInfo, templateIdOf } from "@varve/runtime";
import { z } from "zod";
import { type Caller, teamFilter } from "../keys/caller.ts";
import { meaningsOf } from "../keys/names.ts";
import type { Api, RouteContext } from "./api.ts";
import { commaList, metadataFilter, pageFields, pageToken } from "./requests.ts";
import { listed, listedSchema } from "./views.ts";

const olderQuery = z.object({ metadata: metadataFilter.optional() });
const pageQuery = olderQuery.extend({
  ...pageFields,
  state: commaList(z.enum(["running", "paused"]), 8).optional(),
  template: z.string().max(256).optional(),
  startedAfter: z.iso.datetime({ offset: true }).transform(Date.parse).optional(),
  order: z.enum(["asc", "desc"]).optional(),
  idPrefix: z.string().max(64).optional(),
});

/** Goes by the sandboxes' own records, since a template may have been deleted, or its name moved. */
function templateFilter({ sandboxes, snapshots }: Runtime, caller: Caller, reference: string): string {
  const meanings = meaningsOf(caller, reference.toLowerCase().replace(/:default$/, "")).flatMap((meaning) => [
    // A name without a tag stands for all of a template's builds, and a build's ID for its name.
    ...(meaning.includes(":") ? [] : [templateIdOf(meaning)]),
    meaning,
    ...(snapshots.known(meaning)?.names.slice(0, 1) ?? []),
  ]);
  const isUsed = (template: string): boolean =>
    sandboxes.list({ team: teamFilter(caller), template, limit: 1 }).length > 0;
  return meanings.find(isUsed) ?? reference;
}

export function addListRoutes(api: Api, { runtime }: RouteContext): void {
  const { sandboxes } = runtime;
  const { id: nodeId } = runtime.node();
  const view = (sandbox: SandboxInfo): z.infer<typeof listedSchema> => listed(sandbox, nodeId);
  const response = { 200: z.array(listedSchema) };

  api.get(
    "/sandboxes",
    { schema: { summary: "List running sandboxes", querystring: olderQuery, response } },
    async ({ query, caller }) => sandboxes.list({ ...query, team: teamFilter(caller), state: "running" }).map(view),
  );

  api.get(
    "/v2/sandboxes",
    { schema: { summary: "List a page of sandboxes", querystring: pageQuery, response } },
    async ({ query: { state: states, template, limit, nextToken, ...given }, caller }, reply) => {
      const state = new Set(states).size === 1 ? states?.[0] : undefined;
      const filters = {
        ...given,
        team: teamFilter(caller),
        template: template && templateFilter(runtime, caller, template),
      };
      const after = nextToken && { startedAt: nextToken.time, id: nextToken.id };
      const found = sandboxes.list({ ...filters, state, after, limit: limit + 1 });
      if (found.length > limit)
        reply.header("x-next-token", pageToken(found[limit - 1].startedAt, found[limit - 1].id));
      if (state !== "paused") reply.header("x-total-running", sandboxes.count({ ...filters, state: "running" }));
      return found.slice(0, limit).map(view);
    },
  );
}
