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

  /** Runs `work` with the sole right to the sandbox's pause. Gives false if another server has that. */
  async withPause(sandbox: SandboxRecord, work: (pause: SnapshotRecord) => Promise<void>): Promise<boolean> {
    const { database, removals, repository, snapshots, blobs, transfers } = this.#host.store;
    const id = sandbox.standing.state === "paused" ? sandbox.standing.snapshotId : "";
    return removals.turns.run(id, async () => {
      const pause = snapshots.get(id);
      if (!pause) return false;
      using _lease = blobs.lease(blobsOf(pause.content));
      await using undo = new AsyncDisposableStack();
      if (pause.offered) {
        const key = documentKey(pause);
        database.setMeta(CLAIMING + id, "");
        undo.defer(() => this.#release(id));
        const [held, claimed] = await allOrFirstFailure([
          transfers.hold(blobsOf(pause.content), key, this.#host.background.signal),
          repository.claim(id).then(async (won) => ({ won, offered: await repository.objects.has(key) })),
        ]);
        if (held && claimed.offered && !claimed.won) {
          const claim = `${repository.objects.description}/${keys.claim(id)}`;
          throw sandboxNotFound(
            sandbox.id,
            `Another server is taking it. If that one is gone for good, delete ${claim}.`,
          );
        }
        if (!held || !claimed.offered) {
          await repository.checkIdentity();
          this.#catalog.forgetPause(pause);
          return false;
        }
      }
      await work(pause);
      undo.move();
      // Whatever is left of the claim is now among the removals.
      if (pause.offered) this.#release(id);
      return true;
    });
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
