import { type Runtime, templateIdOf } from "@varve/runtime";
import { z } from "zod";
import { type Api, noContent, type RouteContext } from "../control/api.ts";
import { HttpError } from "../control/errors.ts";
import { pageFields, pageToken, reference } from "../control/requests.ts";
import { type Caller, owns, teamFilter } from "../keys/caller.ts";
import { ownTemplate, startingPoint, templateNotFound, usableTemplate } from "../keys/names.ts";
import { addBuildRoutes } from "./build-routes.ts";
import {
  changeableTemplate,
  findTemplate,
  type Template,
  templateNamed,
  unlessNotFound,
  visibleTemplate,
} from "./lookup.ts";
import { addUploadRoutes } from "./upload-routes.ts";
import { buildIdOf, listed, listedSchema, texts, withBuilds, withBuildsSchema } from "./views.ts";
import { addWarmRoutes } from "./warm-routes.ts";

const params = z.object({ templateID: reference });
const tagList = z.array(reference).min(1).max(100);

/** A tag may come as `name:tag`. */
const bareTag = (tag: string): string => tag.slice(tag.lastIndexOf(":") + 1).toLowerCase();

export function addTemplateRoutes(api: Api, context: RouteContext): void {
  const { runtime } = context;
  api.addHook("preHandler", (request, _reply, done) => {
    if (!/^(\/v\d|\/varve)?\/(templates|origins|warm)\b/.test(request.routeOptions.url ?? "")) return done();
    runtime.builds.catchUp((request.params as { buildID?: string }).buildID).then(() => done(), done);
  });
  addWarmRoutes(api, context);
  addBuildRoutes(api, runtime);
  addUploadRoutes(api, runtime);
  addLookupRoutes(api, runtime);
  addChangeRoutes(api, runtime);
  addTagRoutes(api, runtime);
}

function addLookupRoutes(api: Api, runtime: Runtime): void {
  const { builds, snapshots } = runtime;
  const recent = (caller: Caller, template: Template): ReturnType<typeof builds.of> =>
    builds.of(template.name).filter((build) => owns(caller, build));

  /** Those that have a ready build, in the order of their IDs. */
  const all = async (caller: Caller): Promise<Template[]> => {
    const found = await snapshots.list({ kind: "template", team: teamFilter(caller), limit: Number.MAX_SAFE_INTEGER });
    const names = new Set(found.flatMap((snapshot) => snapshot.names.map((name) => name.split(":")[0])));
    return [...names].flatMap((name) => templateNamed(runtime, name) ?? []).sort((a, b) => (a.id < b.id ? -1 : 1));
  };

  const response = { 200: z.array(listedSchema) };
  api.get("/templates", { schema: { summary: "List all templates", response } }, async ({ caller }) =>
    (await all(caller)).map((template) => listed(template, recent(caller, template))),
  );

  api.get(
    "/v2/templates",
    { schema: { summary: "List templates, a page at a time", querystring: z.object(pageFields), response } },
    async ({ caller, query: { limit, nextToken } }, reply) => {
      const rest = (await all(caller)).filter(({ id }) => id > (nextToken?.id ?? ""));
      if (rest.length > limit) reply.header("X-Next-Token", pageToken(0, rest[limit - 1].id));
      return rest.slice(0, limit).map((template) => listed(template, recent(caller, template)));
    },
  );

  api.get(
    "/templates/:templateID",
    { schema: { summary: "Describe a template and its builds", params, response: { 200: withBuildsSchema } } },
    async ({ caller, params }) => {
      const template = await visibleTemplate(runtime, caller, params.templateID);
      return withBuilds(template, recent(caller, template));
    },
  );

  api.get(
    "/templates/aliases/:alias",
    {
      schema: {
        summary: "Look a name up. It exists once a build of it is ready",
        params: z.object({ alias: reference }),
        response: { 200: z.object({ templateID: z.string(), public: z.boolean() }) },
      },
    },
    async ({ caller, params: { alias } }) => {
      const exact = await unlessNotFound(usableTemplate(snapshots, caller, alias));
      const template = await findTemplate(runtime, caller, alias);
      if (exact)
        return { templateID: exact.kind === "template" && template ? template.id : exact.id, public: exact.public };
      if (template?.tags.size && !alias.includes(":")) return { templateID: template.id, public: template.public };
      if (snapshots.isOffered(alias)) return { templateID: templateIdOf(alias.toLowerCase()), public: true };
      throw templateNotFound(alias);
    },
  );

  api.post(
    "/varve/templates/:templateID/prepare",
    {
      schema: {
        summary: "Make a built-in template. After 45 s it answers 503, and goes on",
        params,
        response: { 200: z.object({ snapshotID: z.string() }) },
      },
    },
    async ({ caller, params }) => ({
      snapshotID: (await snapshots.prepare(await startingPoint(snapshots, caller, params.templateID))).id,
    }),
  );
}

function addChangeRoutes(api: Api, runtime: Runtime): void {
  const { builds, snapshots } = runtime;

  api.delete(
    "/templates/:templateID",
    { schema: { summary: "Delete a template, one of its tags, or a snapshot", params, response: { 204: noContent } } },
    async ({ caller, params: { templateID } }, reply) => {
      const exact = await unlessNotFound(ownTemplate(snapshots, caller, templateID));
      const [, tag] = templateID.toLowerCase().split(":");
      if (exact && (exact.kind === "snapshot" || exact.id === templateID)) await snapshots.delete(exact.id);
      else {
        const { name, tags } = await changeableTemplate(runtime, caller, templateID);
        if (tag === undefined) await builds.delete(name);
        else if (tags.has(tag)) await builds.tags.remove(name, [tag]);
        else if (exact) await snapshots.delete(exact.id);
        else throw templateNotFound(templateID);
      }
      return reply.code(204).send();
    },
  );

  for (const path of ["/v2/templates/:templateID", "/templates/:templateID"]) {
    const body = z.object({ public: z.boolean().nullish() });
    const response = { 200: z.object({ names: texts }) };
    api.patch(
      path,
      { schema: { summary: "Let every team start a template, or only its own", params, body, response } },
      async ({ caller, params, body }) => {
        const { name, tags } = await changeableTemplate(runtime, caller, params.templateID);
        if (tags.size === 0) throw new HttpError(409, "The template has no build that is ready. Wait for one.");
        if (typeof body.public === "boolean") await builds.tags.setPublic(name, body.public);
        return { names: [name] };
      },
    );
  }
}

function addTagRoutes(api: Api, runtime: Runtime): void {
  const { builds, snapshots } = runtime;

  api.get(
    "/templates/:templateID/tags",
    {
      schema: {
        summary: "List a template's tags",
        params,
        response: { 200: z.array(z.object({ tag: z.string(), buildID: z.uuid(), createdAt: z.iso.datetime() })) },
      },
    },
    async ({ caller, params }) => {
      const { tags } = await visibleTemplate(runtime, caller, params.templateID);
      return [...tags].map(([tag, it]) => ({
        tag,
        buildID: buildIdOf(it),
        createdAt: new Date(it.createdAt).toISOString(),
      }));
    },
  );

  api.post(
    "/templates/tags",
    {
      schema: {
        summary: "Move tags to a build",
        body: z.object({ target: reference, tags: tagList }),
        response: { 201: z.object({ buildID: z.uuid(), tags: texts }) },
      },
    },
    async ({ caller, body }, reply) => {
      const { name } = await changeableTemplate(runtime, caller, body.target);
      const snapshot = await ownTemplate(snapshots, caller, body.target);
      const tags = [...new Set(body.tags.map(bareTag))];
      await builds.tags.assign(name, snapshot.id, tags);
      return reply.code(201).send({ buildID: buildIdOf(snapshot), tags });
    },
  );

  api.delete(
    "/templates/tags",
    {
      schema: {
        summary: "Remove tags",
        body: z.object({ name: reference, tags: tagList }),
        response: { 204: noContent },
      },
    },
    async ({ caller, body }, reply) => {
      const { name } = await changeableTemplate(runtime, caller, body.name);
      const tags = body.tags.map(bareTag);
      if (tags.includes("default")) throw new HttpError(400, 'tags: "default" cannot be removed. Delete the template.');
      await builds.tags.remove(name, tags);
      return reply.code(204).send();
    },
  );
}
