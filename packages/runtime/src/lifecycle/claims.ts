import { allOrFirstFailure } from "../async/settle.ts";
import { blobsOf } from "../content.ts";
import type { Host } from "../machine/host.ts";
import { keys } from "../repository/documents.ts";
import type { Catalog } from "../snapshots/catalog.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";
import { documentKey, type SnapshotRecord } from "../store/snapshots.ts";
import { sandboxNotFound } from "./states.ts";

/** With an ID, the record that this server may hold a claim that it has not used. */
const CLAIMING = "claiming:";

/** Lets exactly one of the servers that share a repository take a paused sandbox. */
export class PauseClaims {
  readonly #host: Host;
  readonly #catalog: Catalog;

  constructor(host: Host, catalog: Catalog) {
    this.#host = host;
    this.#catalog = catalog;
  }

  /** Gives up the claims that an earlier server was in the middle of. */
  releaseStale(): void {
    for (const id of this.#host.store.database.metaSuffixes(CLAIMING)) this.#release(id);
  }

  /**
   * Runs `work` with the sole right to the sandbox's pause. Gives false if another server has that. `next` is what the
   * sandbox is about to be, if anything.
   */
  async withPause(
    sandbox: SandboxRecord,
    next: SandboxRecord | undefined,
    work: (pause: SnapshotRecord) => Promise<void>,
  ): Promise<boolean> {
    const { removals, snapshots, blobs, ownership } = this.#host.store;
    const id = sandbox.standing.state === "paused" ? sandbox.standing.snapshotId : "";
    return removals.turns.run(id, async () => {
      const pause = snapshots.get(id);
      if (!pause) return false;
      using _lease = blobs.lease(blobsOf(pause.content));
      await using claim = new AsyncDisposableStack();
      // Another node may have restored it from an earlier pause, and a kill would free that one's volumes.
      const asks = pause.offered || (ownership.enabled && !next);
      if (asks && !(await (ownership.enabled ? this.#claimInCluster(pause, next, claim) : this.#claim(pause, claim)))) {
        this.#catalog.forgetPause(pause);
        return false;
      }
      await work(pause);
      // Nobody could take it, so the cluster can be told afterwards.
      if (!asks) void ownership.announce(sandbox.id);
      return true;
    });
  }

  async #claim(pause: SnapshotRecord, claim: AsyncDisposableStack): Promise<boolean> {
    const { database, repository } = this.#host.store;
    const { id, sandboxId = "" } = pause;
    database.setMeta(CLAIMING + id, "");
    // If the pause was used, whatever is left of the claim is by then among the removals.
    claim.defer(() => this.#release(id));
    const [held, claimed] = await allOrFirstFailure([
      this.#hold(pause),
      repository.claim(id).then(async (won) => ({ won, offered: await repository.objects.has(documentKey(pause)) })),
    ]);
    if (held && claimed.offered && !claimed.won) {
      const place = `${repository.objects.description}/${keys.claim(id)}`;
      throw sandboxNotFound(sandboxId, `Another server is taking it. If that one is gone for good, delete ${place}.`);
    }
    if (!held || !claimed.offered) await repository.checkIdentity();
    return held && claimed.offered;
  }

  async #claimInCluster(
    pause: SnapshotRecord,
    next: SandboxRecord | undefined,
    claim: AsyncDisposableStack,
  ): Promise<boolean> {
    const [own] = await allOrFirstFailure([
      this.#host.store.ownership.intend(pause.sandboxId ?? "", next).then((intent) => claim.use(intent)),
      // Its owner alone deletes the document, so a node that owns it need not ask whether the hold came in time.
      next && this.#hold(pause),
    ]);
    return own !== undefined;
  }

  #hold(pause: SnapshotRecord): Promise<boolean> {
    return this.#host.store.transfers.holdSnapshot(pause, this.#host.background.signal);
  }

  /** Puts a pause back on offer after an attempt on it failed, however long the repository is out of reach. */
  #release(id: string): void {
    const { database, removals, repository } = this.#host.store;
    this.#host.background.retry("give up the claim on a pause", () =>
      removals.turns.run(id, async () => {
        if (!removals.has(keys.claim(id))) await repository.unclaim(id);
        database.deleteMeta(CLAIMING + id);
      }),
    );
  }
}
