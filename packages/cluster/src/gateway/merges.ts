// Makes one answer of all nodes' answers.
import type { Merge } from "./routes.ts";

const PAGE_DEFAULT = 100;

export interface Part<Body> {
  readonly body: Body;
  readonly headers: Readonly<Record<string, string | string[] | undefined>>;
}

export interface Merged {
  readonly body: unknown;
  readonly headers?: Record<string, string>;
}

export interface Listed {
  readonly sandboxID: string;
  readonly startedAt: string;
  readonly endAt: string;
  readonly state: string;
}

interface Team {
  readonly team: string;
  readonly running: Readonly<Record<string, number>>;
}

const compare = (a: string, b: string): number => (a < b ? -1 : a > b ? 1 : 0);

/** A sandbox keeps its start time wherever it goes, so it has one place in the order. */
function inOrder(parts: readonly Part<Listed[]>[], ascending: boolean): Listed[] {
  const byId = new Map<string, Listed>();
  for (const sandbox of parts.flatMap(({ body }) => body)) {
    // Two nodes may both list one that moves. The one that runs it, or paused it last, has it.
    const other = byId.get(sandbox.sandboxID);
    const isNewer = other && (compare(sandbox.state, other.state) || compare(sandbox.endAt, other.endAt)) > 0;
    if (!other || isNewer) byId.set(sandbox.sandboxID, sandbox);
  }
  const sorted = [...byId.values()].sort(
    (a, b) => compare(a.startedAt, b.startedAt) || compare(a.sandboxID, b.sandboxID),
  );
  return ascending ? sorted : sorted.reverse();
}

/** Each node gives its own next page after the same token, and the first of all those are the cluster's. */
export function mergePages(parts: readonly Part<Listed[]>[], query: URLSearchParams): Merged & { body: Listed[] } {
  const limit = Number(query.get("limit") ?? PAGE_DEFAULT);
  const all = inOrder(parts, query.get("order") === "asc");
  const body = all.slice(0, limit);
  const headers: Record<string, string> = {};
  const last = body.at(-1);
  if (last && (all.length > limit || parts.some((part) => part.headers["x-next-token"]))) {
    headers["x-next-token"] = `${Date.parse(last.startedAt)}-${last.sandboxID}`;
  }
  const totals = parts.flatMap((part) => part.headers["x-total-running"] ?? []).map(Number);
  if (totals.length > 0) headers["x-total-running"] = `${totals.reduce((sum, count) => sum + count)}`;
  return { body, headers };
}

export function sumOf<Name extends string>(records: readonly Readonly<Record<Name, number>>[]): Record<Name, number> {
  const names = Object.keys(records[0]) as Name[];
  const sums = names.map((name) => [name, records.reduce((sum, record) => sum + (record[name] ?? 0), 0)]);
  return Object.fromEntries(sums);
}

function mergeTeams(parts: readonly Part<Team[]>[]): Merged {
  const byName = Map.groupBy(
    parts.flatMap(({ body }) => body),
    ({ team }) => team,
  );
  const teams = [...byName.values()].map((views) => ({
    ...views[0],
    running: sumOf(views.map(({ running }) => running)),
  }));
  return { body: teams.sort((a, b) => compare(a.team, b.team)) };
}

/** The nodes have checked the query, and their bodies are trusted. */
export const MERGES: Record<Merge, (parts: readonly Part<never>[], query: URLSearchParams) => Merged> = {
  sandboxes: (parts) => ({ body: inOrder(parts, false) }),
  "sandbox-page": mergePages,
  teams: mergeTeams,
  metrics: (parts: readonly Part<{ sandboxes: object }>[]) => ({
    body: { sandboxes: Object.fromEntries(parts.flatMap(({ body }) => Object.entries(body.sandboxes))) },
  }),
  nodes: (parts: readonly Part<{ id: string }[]>[]) => ({
    body: parts.flatMap(({ body }) => body).sort((a, b) => compare(a.id, b.id)),
  }),
};
