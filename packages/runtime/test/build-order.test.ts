import { mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { pino } from "pino";
import { expect, onTestFinished, test, vi } from "vitest";
import { Background } from "../src/async/background.ts";
import { Builds } from "../src/builds/builds.ts";
import { TeamQueue } from "../src/builds/queue.ts";
import { type BuildInfo, BuildRecords } from "../src/builds/records.ts";
import { Templates } from "../src/snapshots/templates.ts";
import { Database } from "../src/store/database.ts";

test("a team's many builds let another's through", async () => {
  const queue = new TeamQueue(2);
  const started: string[] = [];
  const add = (team: string) => queue.run(team, async () => started.push(team));
  const many = Array.from({ length: 10 }, () => add("many"));
  expect([queue.aheadOf("many"), queue.aheadOf("one")]).toEqual([10, 2]);
  await Promise.all([...many, add("one")]);
  expect([started.indexOf("one"), queue.aheadOf("many")]).toEqual([2, 0]);
});

test("the later build keeps a tag, within one millisecond and behind many others", async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-builds-"));
  using database = new Database(join(directory.path, "records.sqlite"));
  const records = new BuildRecords(database);
  const add = (id: string, rest: Partial<BuildInfo> = {}) =>
    records.put({ id, team: "t", template: "app", tags: ["v1"], status: "building", createdAt: 1, ...rest });
  add("before", { snapshotId: "old" });
  add("slow");
  add("quick", { snapshotId: "new" });
  add("unrelated", { template: "other", snapshotId: "old" });
  for (let count = 0; count < 150; count++) add(`more-${count}`);
  expect(records.hasLater("slow", "v1", "new")).toBe(true);
  expect(records.hasLater("slow", "v2", "new")).toBe(false);
  expect(records.hasLater("slow", "v1", "old")).toBe(false);
  expect(records.hasLater("quick", "v1", "new")).toBe(false);
  // A full disk kept that build from recording its snapshot.
  expect(records.hasLater("slow", "v1", "unrecorded", "more-0")).toBe(true);
  expect(records.hasLater("more-1", "v1", "unrecorded", "more-0")).toBe(false);
});

test("a build that ends while the disk is full is recorded once there is room", async () => {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-builds-"));
  using database = new Database(join(directory.path, "records.sqlite"));
  await using background = new Background(pino({ enabled: false }));
  const obtain = async (): Promise<never> => {
    vi.spyOn(database, "run").mockImplementationOnce(() => {
      throw new Error("database or disk is full");
    });
    throw new Error("No such template.");
  };
  const blobs = { lease: () => new DisposableStack() };
  const store = { database, repository: {}, snapshots: {}, directory: { root: "" }, blobs };
  const builds = new Builds({
    host: { store, background, vmm: { identity: {} } },
    templates: { obtain },
    pools: { trim: async () => {} },
  } as unknown as ConstructorParameters<typeof Builds>[0]);

  const { id } = await builds.register({ team: "t", name: "app" });
  await builds.start(id, { dialect: "docker", stages: [{ from: { template: "gone" }, steps: [] }] });
  await expect.poll(() => builds.get(id)).toMatchObject({ status: "error", failure: { message: "No such template." } });
});

test("an outdated built-in template is made again, once, by its name or its ID, and callers wait 45 s", async () => {
  // Fake timers are not disposable.
  const real = setTimeout;
  const timer = vi.spyOn(globalThis, "setTimeout").mockImplementation((work, ms) => real(work, ms === 45_000 ? 1 : ms));
  onTestFinished(() => timer.mockRestore());
  const outdated = { id: "its-id", recipe: "built-in:app:1:boot", content: {} };
  const known = (reference: string) => (["app", outdated.id].includes(reference) ? outdated : undefined);
  const templates = new Templates({
    host: {
      bootFiles: async () => ({ fingerprint: "boot" }),
      vmm: { identity: { name: "qemu" } },
      store: { repository: {} },
    },
    catalog: { known, find: async (reference: string) => known(reference) },
  } as unknown as ConstructorParameters<typeof Templates>[0]);
  const image = vi.fn(() => new Promise<string>(() => {}));
  templates.register({ name: "app", version: 2, image });

  for (const reference of [outdated.id, "app"]) {
    const answer = templates.obtain(reference).catch((error) => error);
    expect(await answer).toMatchObject({ code: "UNAVAILABLE", message: expect.stringContaining("is being built") });
  }
  expect(image).toHaveBeenCalledOnce();
});
