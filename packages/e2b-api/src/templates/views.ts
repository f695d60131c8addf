// The bodies of the template routes' replies.

import { createHash } from "node:crypto";
import type { BuildInfo, BuildLogEntry, SnapshotInfo } from "@varve/runtime";
import { z } from "zod";
import { iso, time } from "../control/views.ts";
import { ENVD_VERSION } from "../envd/wire.ts";
import type { Template } from "./lookup.ts";

export const LOG_LEVELS = ["debug", "info", "warn", "error"] as const;

export const texts = z.array(z.string());
export const statusSchema = z.enum(["waiting", "building", "ready", "error"]);
const resources = { cpuCount: z.int(), memoryMB: z.int(), diskSizeMB: z.int(), envdVersion: z.string() };

const headSchema = z.object({
  templateID: z.string(),
  public: z.boolean(),
  aliases: texts,
  names: texts,
  createdAt: time,
  updatedAt: time,
  lastSpawnedAt: z.null(),
  spawnCount: z.int().describe("Always 0: starts are not counted"),
});

export const listedSchema = headSchema
  .extend({ ...resources, buildID: z.uuid(), buildStatus: statusSchema, buildCount: z.int(), createdBy: z.null() })
  .meta({ id: "Template" });

const buildSchema = z.object({
  ...resources,
  buildID: z.uuid(),
  status: statusSchema,
  createdAt: time,
  updatedAt: time,
  finishedAt: time.optional(),
});

export const withBuildsSchema = headSchema.extend({ builds: z.array(buildSchema) });

export const logEntrySchema = z
  .object({ timestamp: time, level: z.enum(LOG_LEVELS), message: z.string(), step: z.string().optional() })
  .meta({ id: "BuildLogEntry" });

export const aliasOf = (name: string): string => name.slice(name.indexOf("/") + 1);

/** What was pulled or captured had no build, and Python's SDK needs a UUID. */
export function buildIdOf({ id, buildId }: SnapshotInfo): string {
  const hex = createHash("sha256").update(id).digest("hex");
  return buildId ?? hex.replace(/^(.{8})(.{4}).(.{3}).(.{3})(.{12}).*/, "$1-$2-4$3-8$4-$5");
}

function resourcesOf(
  shape: Pick<BuildInfo, "cpuCount" | "memoryMiB" | "diskMiB">,
): z.infer<z.ZodObject<typeof resources>> {
  const { cpuCount = 0, memoryMiB: memoryMB = 0, diskMiB: diskSizeMB = 0 } = shape;
  return { cpuCount, memoryMB, diskSizeMB, envdVersion: ENVD_VERSION };
}

/** Its builds that are ready, and this server's others. Newest first. */
function buildsOf({ tags }: Template, recent: readonly BuildInfo[]): z.infer<typeof buildSchema>[] {
  const snapshots = new Map(tags.values().map((snapshot) => [snapshot.id, snapshot]));
  const unrecorded = snapshots.values().filter((snapshot) => !recent.some(({ id }) => id === snapshot.buildId));
  const all = [
    ...recent.map((build) => ({ ...snapshots.get(build.snapshotId ?? ""), ...build })),
    ...unrecorded.map((it) => ({ ...it, id: buildIdOf(it), status: "ready" as const, finishedAt: it.createdAt })),
  ];
  return all
    .sort((a, b) => b.createdAt - a.createdAt)
    .map(({ id: buildID, status, createdAt, finishedAt, ...shape }) => ({
      ...resourcesOf(shape),
      buildID,
      status,
      createdAt: iso(createdAt),
      updatedAt: iso(finishedAt ?? createdAt),
      finishedAt: finishedAt === undefined ? undefined : iso(finishedAt),
    }));
}

export function withBuilds(template: Template, recent: readonly BuildInfo[]): z.infer<typeof withBuildsSchema> {
  const builds = buildsOf(template, recent);
  return {
    templateID: template.id,
    public: template.public,
    aliases: [aliasOf(template.name)],
    names: [template.name],
    createdAt: builds[builds.length - 1].createdAt,
    updatedAt: builds[0].updatedAt,
    lastSpawnedAt: null,
    spawnCount: 0,
    builds,
  };
}

/** It describes the build that the plain name starts, or else the newest. */
export function listed(template: Template, recent: readonly BuildInfo[]): z.infer<typeof listedSchema> {
  const { builds, ...head } = withBuilds(template, recent);
  const main = template.tags.get("default");
  const shown = builds.find(({ buildID }) => main && buildID === buildIdOf(main)) ?? builds[0];
  const { buildID, status: buildStatus, cpuCount, memoryMB, diskSizeMB, envdVersion } = shown;
  const build = { buildID, buildStatus, cpuCount, memoryMB, diskSizeMB, envdVersion };
  return { ...head, ...build, buildCount: builds.length, createdBy: null };
}

export function logEntry({ at, ...rest }: BuildLogEntry): z.infer<typeof logEntrySchema> {
  return { timestamp: iso(at), ...rest };
}
