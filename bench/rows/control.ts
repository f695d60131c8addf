import { DataDirectory } from "../../packages/runtime/src/host/data-directory.ts";
import { newId } from "../../packages/runtime/src/ids.ts";
import { openStore } from "../../packages/runtime/src/store/store.ts";
import type { TestServer } from "../../test/support/server.ts";
import { type BenchContext, elapsedMs, type Row } from "../row.ts";
import { Rig } from "../sandbox/rig.ts";

const PAGE = 100;
const PAGES_A_ROUND = 20;

/** One matches a page's worth, spread over all the records, and one matches a fifth of them. */
const FILTERS = { rare: "tier=free&job=wanted", common: "tier=free&region=0" };

/** Copies the records of a sandbox that was really paused, as `count` sandboxes with a pause each. */
async function multiply(directory: string, id: string, count: number): Promise<void> {
  await using cleanup = new AsyncDisposableStack();
  const { database, sandboxes, snapshots } = await openStore(
    cleanup.use(DataDirectory.lock(directory)),
    undefined,
    cleanup,
  );
  const [original, [pause]] = [sandboxes.get(id), snapshots.pausesOf(id)];
  if (!original) throw new Error("The paused sandbox has no record.");
  database.transaction(() => {
    for (let index = 0; index < count; index++) {
      const [sandboxId, snapshotId] = [newId(), newId()];
      const metadata = {
        tier: "free",
        region: `${index % 5}`,
        job: index % (count / PAGE) === 0 ? "wanted" : `${index}`,
      };
      snapshots.insert({ ...pause, id: snapshotId, sandboxId });
      sandboxes.insert({
        ...original,
        id: sandboxId,
        startedAt: original.startedAt - 1000 * index,
        settings: { ...original.settings, metadata },
        standing: { state: "paused", snapshotId },
      });
    }
  });
}

async function serverWith(context: BenchContext, count: number): Promise<TestServer> {
  const rig = await Rig.start(context, { args: [] });
  const sandbox = await rig.create();
  await sandbox.pause();
  await rig.untilPublished(`/sandboxes/${sandbox.sandboxId}`);
  await rig.server.signal("SIGTERM");
  await multiply(rig.server.directory, sandbox.sandboxId, count);
  context.note(`a server with ${count} records starts in ${Math.round(await elapsedMs(() => rig.server.launch()))} ms`);
  return rig.server;
}

/** As a team asks, so that the team is one more filter. */
async function pageMs(server: TestServer, filter: string): Promise<number> {
  const url = `${server.url}/v2/sandboxes?${new URLSearchParams({ state: "paused", metadata: filter })}`;
  const headers = { "x-api-key": server.apiKey, "x-team-id": "default" };
  return elapsedMs(async () => {
    const page = (await (await fetch(url, { headers })).json()) as unknown[];
    if (page.length !== PAGE) throw new Error(`The page of ${filter} has ${page.length} sandboxes.`);
  });
}

/** The slower filter counts. */
async function slowestPageMs(server: TestServer, pages: number): Promise<number> {
  const medians: number[] = [];
  for (const filter of Object.values(FILTERS)) {
    const samples: number[] = [];
    while (samples.length < pages) samples.push(await pageMs(server, filter));
    medians.push(samples.sort((a, b) => a - b)[pages >> 1]);
  }
  return Math.max(...medians);
}

const list: Row = {
  id: "list",
  unit: "ms",
  rounds: 11,
  async prepare(context) {
    const pages = context.small ? 1 : PAGES_A_ROUND;
    const few = await serverWith(context, 1000);
    const many = context.small ? few : await serverWith(context, 100_000);
    return { value: () => slowestPageMs(many, pages), baseline: () => slowestPageMs(few, pages) };
  },
};

export const rows: Row[] = [list];
