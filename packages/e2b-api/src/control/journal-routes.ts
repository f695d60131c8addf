// Sandboxes' metrics and logs.
import type { LogEntry, MetricsSample } from "@varve/runtime";
import { z } from "zod";
import { owns, teamFilter } from "../keys/caller.ts";
import { ownSandbox } from "../keys/sandboxes.ts";
import type { Api, RouteContext } from "./api.ts";
import { commaList, sandboxParameter as params, wholeNumber } from "./requests.ts";
import { iso, time } from "./views.ts";

const LOG_PAGE_MAX = 1000;
const METRICS_IDS_MAX = 100;

const metricSchema = z.object({
  timestamp: time,
  timestampUnix: z.int(),
  cpuCount: z.int(),
  cpuUsedPct: z.number(),
  memUsed: z.int(),
  memTotal: z.int(),
  memCache: z.int(),
  diskUsed: z.int(),
  diskTotal: z.int(),
});

const metricView = (sample: MetricsSample): z.infer<typeof metricSchema> => ({
  timestamp: iso(sample.at),
  timestampUnix: Math.floor(sample.at / 1000),
  cpuCount: sample.cpuCount,
  cpuUsedPct: sample.cpuUsedPercent,
  memUsed: sample.memoryUsedBytes,
  memTotal: sample.memoryTotalBytes,
  memCache: sample.memoryCacheBytes,
  diskUsed: sample.diskUsedBytes,
  diskTotal: sample.diskTotalBytes,
});

const level = z.enum(["debug", "info", "warn", "error"]);
const entrySchema = z.object({ timestamp: time, level, message: z.string(), fields: z.record(z.string(), z.string()) });

const entryView = ({ at, ...entry }: LogEntry): z.infer<typeof entrySchema> => ({ timestamp: iso(at), ...entry });

/** E2B's CLI parses each line as JSON. */
function lineView({ at, level, message, fields }: LogEntry): { timestamp: string; line: string } {
  return { timestamp: iso(at), line: JSON.stringify({ ...fields, timestamp: iso(at), level, message }) };
}

export function addMetricsRoutes(api: Api, { runtime: { sandboxes } }: RouteContext): void {
  api.get(
    "/sandboxes/:sandboxID/metrics",
    {
      schema: {
        summary: "A sandbox's use of CPU, memory and disk, between two Unix times",
        params,
        querystring: z
          .object({ start: wholeNumber.default(0), end: wholeNumber.default(Number.MAX_SAFE_INTEGER) })
          .refine(({ start, end }) => start <= end, { path: ["start"], error: "may not be after end" }),
        response: { 200: z.array(metricSchema) },
      },
    },
    async (request) => {
      const { start, end } = request.query;
      const samples = await sandboxes.metrics((await ownSandbox(sandboxes, request)).id);
      return samples.map(metricView).filter(({ timestampUnix: at }) => start <= at && at <= end);
    },
  );

  api.get(
    "/sandboxes/metrics",
    {
      schema: {
        summary: "The latest metrics of those of the sandboxes that run",
        querystring: z.object({ sandbox_ids: commaList(z.string(), METRICS_IDS_MAX) }),
        response: { 200: z.object({ sandboxes: z.record(z.string(), metricSchema) }) },
      },
    },
    async ({ query, caller }) => {
      const running = query.sandbox_ids.filter((id) => {
        const sandbox = sandboxes.find(id);
        return sandbox?.state === "running" && owns(caller, sandbox);
      });
      // One that ends meanwhile is left out.
      const results = await Promise.allSettled(running.map(async (id) => sandboxes.metrics(id)));
      const latest = results.flatMap((result, index) => {
        const sample = result.status === "fulfilled" ? result.value.at(-1) : undefined;
        return sample ? [[running[index], metricView(sample)] as const] : [];
      });
      return { sandboxes: Object.fromEntries(latest) };
    },
  );
}

export function addLogRoutes(api: Api, { runtime: { sandboxes } }: RouteContext): void {
  api.get(
    "/sandboxes/:sandboxID/logs",
    {
      schema: {
        summary: "A sandbox's log, from a time in milliseconds",
        params,
        querystring: z.object({ start: wholeNumber.default(0), limit: wholeNumber.default(LOG_PAGE_MAX) }),
        response: {
          200: z.object({
            logs: z.array(z.object({ timestamp: time, line: z.string() })),
            logEntries: z.array(entrySchema),
          }),
        },
      },
    },
    async (request) => {
      const { start, limit } = request.query;
      const entries = await sandboxes.logs(request.params.sandboxID, { team: teamFilter(request.caller) });
      const page = entries.filter(({ at }) => at >= start).slice(0, limit);
      return { logs: page.map(lineView), logEntries: page.map(entryView) };
    },
  );

  api.get(
    "/v2/sandboxes/:sandboxID/logs",
    {
      schema: {
        summary: "Search a sandbox's log, either way from a time in milliseconds",
        params,
        querystring: z.object({
          cursor: wholeNumber.optional(),
          limit: wholeNumber.max(LOG_PAGE_MAX).default(LOG_PAGE_MAX),
          direction: z.enum(["forward", "backward"]).default("forward"),
          level: level.default("debug"),
          search: z.string().max(256).default(""),
        }),
        response: { 200: z.object({ logs: z.array(entrySchema) }) },
      },
    },
    async (request) => {
      const { cursor, limit, direction, level: least, search } = request.query;
      const levels = level.options.slice(level.options.indexOf(least));
      const entries = await sandboxes.logs(request.params.sandboxID, { team: teamFilter(request.caller) });
      const matches = entries.filter((entry) => levels.includes(entry.level) && entry.message.includes(search));
      const ordered =
        direction === "forward"
          ? matches.filter(({ at }) => at >= (cursor ?? at))
          : matches.filter(({ at }) => at <= (cursor ?? at)).reverse();
      return { logs: ordered.slice(0, limit).map(entryView) };
    },
  );
}
