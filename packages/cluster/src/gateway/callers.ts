import { hash } from "node:crypto";
import type { IncomingMessage } from "node:http";
import { LRUCache } from "lru-cache";
import type { Fleet } from "./fleet.ts";

const REMEMBERED = { max: 10_000, ttl: 60_000 };

const textOf = (header: string | string[] | undefined): string | undefined => header?.toString();

/** Whose a request is. That only guides it, and spares the cluster work for strangers: nodes decide what it may do. */
export class Callers {
  readonly #teams: LRUCache<string, string, { key: string; team?: string }>;

  constructor(fleet: Fleet) {
    this.#teams = new LRUCache({
      ...REMEMBERED,
      ignoreFetchAbort: true,
      fetchMethod: async (_digest, _stale, { context }) => (await fleet.callAny("caller", context)).team,
    });
  }

  /** Nothing for a key that is wrong. */
  async teamOf({ headers }: IncomingMessage): Promise<string | undefined> {
    const key = textOf(headers["x-api-key"] ?? headers["x-admin-token"]);
    if (key === undefined) return undefined;
    const context = { key, team: textOf(headers["x-team-id"]) };
    return await this.#teams.fetch(hash("sha256", JSON.stringify(context)), { context });
  }
}
