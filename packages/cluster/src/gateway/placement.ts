// Which node starts a sandbox or a build.
import { LRUCache } from "lru-cache";
import { z } from "zod";
import type { Needs } from "../records.ts";
import type { Scheduler } from "../scheduler/scheduler.ts";
import type { Callers } from "./callers.ts";
import type { Choose } from "./deliver.ts";
import type { Exchange } from "./exchange.ts";
import type { Fleet } from "./fleet.ts";
import type { Upstream } from "./upstream.ts";

const NEEDS = { max: 10_000, ttl: 5000 };
const SEARCH_MS = 3000;
/** For a machine whose size the request leaves to the node. */
const USUAL_MEMORY_MIB = 512;

/** What bears on the choice. The node judges the request, so whatever is wrong here counts as left out. */
const wishesSchema = z.object({
  templateID: z.string().max(256).optional().catch(undefined),
  memoryMB: z
    .int()
    .min(1)
    .max(2 ** 24)
    .catch(USUAL_MEMORY_MIB),
  volumeMounts: z.array(z.object({ name: z.string().max(128) })).catch([]),
});

function wishesIn(body: Buffer | undefined): z.infer<typeof wishesSchema> | undefined {
  try {
    return wishesSchema.parse(JSON.parse(body?.toString() ?? ""));
  } catch {
    return undefined;
  }
}

export const needsOfBoot = (memoryMiB: number = USUAL_MEMORY_MIB): Needs => ({ memoryMiB, layers: [] });

interface Origin {
  readonly needs: Needs;
  /** The one node that has it, while it is not published. */
  readonly onlyOn?: string;
}

export class Placement {
  readonly #scheduler: Scheduler;
  readonly #fleet: Fleet;
  readonly #callers: Callers;
  readonly #origins: LRUCache<string, Origin, { template: string; team: string }>;

  constructor(scheduler: Scheduler, fleet: Fleet, callers: Callers) {
    this.#scheduler = scheduler;
    this.#fleet = fleet;
    this.#callers = callers;
    this.#origins = new LRUCache({
      ...NEEDS,
      ignoreFetchAbort: true,
      fetchMethod: (_key, _stale, { context }) => this.#originOf(context),
    });
  }

  async place(needs: Needs, failed: ReadonlySet<string>): Promise<Upstream> {
    const suspects = this.#fleet.members.flatMap(({ id, upstream }) => (upstream?.isSuspect ? [id] : []));
    const { id } = await this.#scheduler.schedule(needs, { exclude: [...failed, ...suspects] }).catch((error) => {
      // A node that has restarted may be suspected for a moment longer.
      if (suspects.every((id) => failed.has(id))) throw error;
      return this.#scheduler.schedule(needs, { exclude: [...failed] });
    });
    return (await this.#fleet.find(id)) ?? (await this.place(needs, new Set([...failed, id])));
  }

  async chooserFor(exchange: Exchange): Promise<Choose> {
    const team = await this.#callers.teamOf(exchange.request);
    const wishes = team === undefined ? undefined : wishesIn(await exchange.body.gather());
    // It will be refused, and must not count as load.
    if (team === undefined || !wishes) return (failed) => this.#fleet.any(failed);
    const { templateID: template, memoryMB, volumeMounts } = wishes;
    const [origin, writer] = await Promise.all([
      template === undefined ? undefined : this.#origins.fetch(`${team}/${template}`, { context: { template, team } }),
      // There it is free at once. Another node would have to wait for it to be published.
      volumeMounts.length > 0 ? this.#writerOf(team, volumeMounts[0].name) : undefined,
    ]);
    const preferred = origin?.onlyOn ?? writer;
    return (failed) =>
      (preferred !== undefined &&
        !failed.has(preferred) &&
        this.#fleet.isSound(preferred) &&
        this.#fleet.get(preferred)) ||
      this.place(origin?.needs ?? needsOfBoot(memoryMB), failed);
  }

  /** Any other node would say that a snapshot is not there, until it is published. */
  async holderOf({ request }: Exchange, template: string): Promise<Choose> {
    const fleet = this.#fleet;
    const team = await this.#callers.teamOf(request);
    const holder = team === undefined ? undefined : (await this.#originOf({ template, team }))?.onlyOn;
    return (failed) => (holder !== undefined && !failed.has(holder) && fleet.get(holder)) || fleet.any(failed);
  }

  async #writerOf(team: string, name: string): Promise<string | undefined> {
    return (await this.#fleet.callAny("volume", { team, name }).catch(() => undefined))?.node;
  }

  async #originOf(asked: { template: string; team: string }): Promise<Origin | undefined> {
    const fleet = this.#fleet;
    const first = await fleet.callAny("origin", asked).catch(() => undefined);
    if (!first || first.published) return first?.needs && { needs: first.needs };
    const sound = fleet.members.filter(({ id }) => fleet.isSound(id));
    const outcomes = await fleet.onEach((node) => fleet.call(node, "origin", asked, SEARCH_MS), sound);
    const { id, value } = outcomes.find((outcome) => outcome.value?.needs) ?? {};
    return value?.needs && { needs: value.needs, onlyOn: value.published ? undefined : id };
  }
}
