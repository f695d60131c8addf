import { type BuildInfo, type BuildLogEntry, type BuildPlan, type Runtime, templateIdOf } from "@varve/runtime";
import { z } from "zod";
import { type Api, noContent } from "../control/api.ts";
import { HttpError } from "../control/errors.ts";
import { reference } from "../control/requests.ts";
import type { Caller } from "../keys/caller.ts";
import { claimName, startingPoint, teamOfName, usableTemplate } from "../keys/names.ts";
import { ownBuild, templateNamed, unlessNotFound } from "./lookup.ts";
import { inspectionSchema, planOf, sdkPlanSchema, stagedPlanSchema } from "./plans.ts";
import { aliasOf, LOG_LEVELS, listed, listedSchema, logEntry, logEntrySchema, statusSchema, texts } from "./views.ts";

const PLAN_BYTES_MAX = 8 * 2 ** 20;
const LOG_PAGE_MAX = 1000;
/** A disk has 64 GiB by default, and an image is taken to fill half of that at most. */
const IMAGE_MIB = 32 * 1024;

const buildParameters = z.object({ templateID: reference, buildID: z.string().max(64) });
const registrationSchema = z.object({
  name: reference.nullish(),
  alias: reference.nullish(),
  tags: z.array(reference).nullish(),
  cpuCount: z.int().nullish(),
  memoryMB: z.int().nullish(),
  minFreeDiskMb: z.int().min(0).nullish(),
  diskSizeMB: z.int().nullish().describe("The disk's whole size"),
});
const registeredSchema = listedSchema.extend({ tags: texts });
const logFields = {
  limit: z.coerce.number().int().min(0).max(LOG_PAGE_MAX).default(100),
  level: z.enum(LOG_LEVELS).default("debug"),
};

async function register(
  runtime: Runtime,
  caller: Caller,
  body: z.infer<typeof registrationSchema>,
): Promise<z.infer<typeof registeredSchema>> {
  const given = body.name ?? body.alias;
  if (!given) throw new HttpError(400, "name: a template needs one.");
  const team = teamOfName(caller, given);
  const name = claimName(runtime.snapshots, caller, team, given);
  const freeMiB = body.minFreeDiskMb ?? 0;
  const build = await runtime.builds.register({
    team,
    name,
    tags: body.tags ?? [],
    cpuCount: body.cpuCount ?? undefined,
    memoryMiB: body.memoryMB ?? undefined,
    diskMiB: body.diskSizeMB ?? (freeMiB > IMAGE_MIB ? freeMiB + 2 * IMAGE_MIB : undefined),
  });
  const template = { id: templateIdOf(build.template), name: build.template, tags: new Map() };
  const isPublic = templateNamed(runtime, build.template)?.public ?? false;
  return {
    ...listed({ ...template, public: isPublic }, [build]),
    aliases: [aliasOf(build.template)],
    tags: [...build.tags],
  };
}

async function start(runtime: Runtime, caller: Caller, build: BuildInfo, plan: BuildPlan): Promise<void> {
  const { snapshots, builds } = runtime;
  const stages = [];
  for (const stage of plan.stages.slice(0, 100)) {
    const template = "template" in stage.from && (await startingPoint(snapshots, caller, stage.from.template));
    stages.push(template ? { ...stage, from: { template } } : stage);
  }
  await builds.start(build.id, { ...plan, stages }, { anonymous: !caller.admin });
}

const atLevel = (entries: readonly BuildLogEntry[], level: BuildLogEntry["level"]): readonly BuildLogEntry[] =>
  level === "debug" ? entries : entries.filter((it) => LOG_LEVELS.indexOf(it.level) >= LOG_LEVELS.indexOf(level));

export function addBuildRoutes(api: Api, runtime: Runtime): void {
  const { builds, snapshots } = runtime;

  for (const path of ["/v3/templates", "/v2/templates"]) {
    const schema = { summary: "Register a build", body: registrationSchema, response: { 202: registeredSchema } };
    api.post(path, { schema }, async (request, reply) =>
      reply.code(202).send(await register(runtime, request.caller, request.body)),
    );
  }

  const starting = { params: buildParameters, response: { 202: noContent } };
  api.post(
    "/v2/templates/:templateID/builds/:buildID",
    { bodyLimit: PLAN_BYTES_MAX, schema: { ...starting, summary: "Start a build", body: sdkPlanSchema } },
    async ({ caller, params, body }, reply) => {
      await start(runtime, caller, ownBuild(runtime, caller, params), planOf(body));
      return reply.code(202).send();
    },
  );

  api.post(
    "/varve/templates/:templateID/builds/:buildID",
    {
      bodyLimit: PLAN_BYTES_MAX,
      schema: { ...starting, summary: "Start a build in stages, by Docker's rules", body: stagedPlanSchema },
    },
    async ({ caller, params, body }, reply) => {
      await start(runtime, caller, ownBuild(runtime, caller, params), { ...body, dialect: "docker" });
      return reply.code(202).send();
    },
  );

  const inspectedSchema = z.object({
    template: z.string().optional(),
    env: texts,
    entrypoint: texts,
    cmd: texts,
    user: z.string().optional(),
  });
  api.post(
    "/varve/origins",
    {
      schema: {
        summary: "Say what a FROM line means: a template, or else an image",
        body: inspectionSchema,
        response: { 200: inspectedSchema },
      },
    },
    async ({ caller, body: { from, login } }) => {
      const found = await unlessNotFound(usableTemplate(snapshots, caller, from));
      const template = found?.id ?? (snapshots.isOffered(from) ? from : undefined);
      const origin = template ? { template } : { image: from, login };
      const access = { team: caller.team, anonymous: !caller.admin };
      const { env, entrypoint, cmd, user } = await builds.configOf(origin, access);
      return { template, env: [...env], entrypoint: [...entrypoint], cmd: [...cmd], user };
    },
  );

  const entries = z.array(logEntrySchema);
  api.get(
    "/templates/:templateID/builds/:buildID/status",
    {
      schema: {
        summary: "Follow a build",
        params: buildParameters,
        querystring: z.object({ ...logFields, logsOffset: z.coerce.number().int().min(0).default(0) }),
        response: {
          200: z.object({
            ...buildParameters.shape,
            status: statusSchema,
            logs: texts,
            logEntries: entries,
            reason: z.object({ message: z.string(), step: z.string().optional() }).optional(),
          }),
        },
      },
    },
    async ({ caller, params, query: { logsOffset, limit, level } }) => {
      const { id, template, status, failure } = ownBuild(runtime, caller, params);
      const logEntries = atLevel(await builds.log(id), level)
        .slice(logsOffset, logsOffset + limit)
        .map(logEntry);
      return { templateID: templateIdOf(template), buildID: id, status, logs: [], logEntries, reason: failure };
    },
  );

  api.get(
    "/templates/:templateID/builds/:buildID/logs",
    {
      schema: {
        summary: "Read a build's log from a time, in milliseconds",
        params: buildParameters,
        querystring: z.object({
          ...logFields,
          cursor: z.coerce.number().int().min(0).optional(),
          direction: z.enum(["forward", "backward"]).default("forward"),
        }),
        response: { 200: z.object({ logs: entries }) },
      },
    },
    async ({ caller, params, query: { cursor, direction, limit, level } }) => {
      const all = atLevel(await builds.log(ownBuild(runtime, caller, params).id), level);
      const wanted =
        direction === "forward"
          ? all.filter(({ at }) => at >= (cursor ?? 0))
          : all.filter(({ at }) => at <= (cursor ?? Infinity)).reverse();
      return { logs: wanted.slice(0, limit).map(logEntry) };
    },
  );
}
