// A seeded walk over real VMs, checked against a model. VARVE_WALK_SEED and VARVE_WALK_STEPS replay or lengthen it.
import { readdir } from "node:fs/promises";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { Sandbox } from "e2b";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { askKeeper, eventually, forkOf, sh, startKeeper } from "./support/guests.ts";
import { TestServer } from "./support/server.ts";

const SEED = Number(process.env.VARVE_WALK_SEED ?? 1);
const STEPS = Number(process.env.VARVE_WALK_STEPS ?? 70);
const SANDBOXES_MAX = 4;
const TIMEOUT_MS = 3600_000;

/** The seed of each key. A file and a block of memory both hold it. */
type Contents = Record<string, number>;

interface Member {
  readonly sandbox: Sandbox;
  contents: Contents;
  paused: boolean;
}

const OPERATIONS = ["pause", "resume", "snapshot", "start", "fork", "delete", "gc", "kill"] as const;

const stepArbitrary = fc.record({
  operation: fc.constantFrom(...OPERATIONS, "write", "write", "write", "pause", "snapshot"),
  target: fc.nat(1000),
  key: fc.constantFrom("a", "b", "c"),
  seed: fc.nat(9),
  /** When the server is killed, counted from the start of the operation. */
  crashAfterMs: fc.nat(80),
  crashes: fc.nat(4).map((roll) => roll === 0),
});

type Step = typeof stepArbitrary extends fc.Arbitrary<infer Value> ? Value : never;

class Walk {
  readonly members = new Map<string, Member>();
  readonly snapshots = new Map<string, Contents>();
  readonly server: TestServer;
  crashes = 0;

  constructor(server: TestServer) {
    this.server = server;
  }

  add(sandbox: Sandbox, contents: Contents): void {
    this.members.set(sandbox.sandboxId, { sandbox, contents, paused: false });
  }

  async check({ sandbox, contents }: Member): Promise<void> {
    const expected = Object.entries(contents)
      .sort()
      .map((pair) => pair.join("="))
      .join(" ");
    expect(await askKeeper(sandbox)).toBe(expected);
    // Direct reads reach the layers, and not the guest's cache.
    const readFiles =
      "cd files || exit 0; for f in *; do echo $f=$(dd if=$f bs=1M iflag=direct status=none | uniq); done | xargs";
    expect(await sh(sandbox, readFiles)).toBe(expected);
  }

  async take(step: Step): Promise<void> {
    const member = [...this.members.values()][step.target % this.members.size];
    if (member.paused && ["write", "snapshot", "fork"].includes(step.operation))
      await this.perform({ ...step, operation: "resume" }, member);
    if (step.operation === "write") return this.write(step, member);
    if (!step.crashes) return this.perform(step, member);

    const attempt = this.perform(step, member, false).catch(() => {});
    await setTimeout(step.crashAfterMs);
    await this.server.signal("SIGKILL");
    await attempt;
    await this.server.launch();
    this.crashes++;
    await this.reconcile(step, member);
  }

  async write({ key, seed }: Step, member: Member): Promise<void> {
    await member.sandbox.files.write(`files/${key}`, `${seed}\n`.repeat(20_000));
    await askKeeper(member.sandbox, `put ${key} ${seed}`);
    member.contents = { ...member.contents, [key]: seed };
  }

  /** The model changes only for what was acknowledged. */
  async perform({ operation, target }: Step, member: Member, check = true): Promise<void> {
    const { sandbox, contents } = member;
    const options = { ...this.server.sdk, timeoutMs: TIMEOUT_MS, retries: 0 };
    const snapshot = [...this.snapshots][target % this.snapshots.size];
    const hasRoom = this.members.size < SANDBOXES_MAX;
    let changed: Sandbox | undefined;
    if (operation === "pause") {
      await sandbox.pause(options);
      member.paused = true;
    } else if (operation === "resume") {
      changed = await sandbox.connect(options);
      member.paused = false;
    } else if (operation === "snapshot") {
      this.snapshots.set((await sandbox.createSnapshot(options)).snapshotId, contents);
    } else if (operation === "start" && snapshot && hasRoom) {
      changed = await Sandbox.create(snapshot[0], options);
      this.add(changed, snapshot[1]);
    } else if (operation === "fork" && hasRoom) {
      [changed] = await forkOf(sandbox, 1, options);
      this.add(changed, contents);
    } else if (operation === "delete" && snapshot) {
      await Sandbox.deleteSnapshot(snapshot[0], options);
      this.snapshots.delete(snapshot[0]);
    } else if (operation === "gc") {
      expect(await (await this.server.request("POST", "/varve/gc")).text()).toContain('"result"');
    } else if (operation === "kill" && this.members.size > 1) {
      await sandbox.kill(options);
      this.members.delete(sandbox.sandboxId);
    }
    const toCheck = check && this.members.get(changed?.sandboxId ?? "");
    if (toCheck) await this.check(toCheck);
  }

  /** The interrupted operation may have happened or not. Nothing else may differ. */
  async reconcile({ operation, target }: Step, member: Member): Promise<void> {
    const { sdk } = this.server;
    const listed = new Map((await Sandbox.list(sdk).nextItems()).map(({ sandboxId, state }) => [sandboxId, state]));
    const snapshots = (await Sandbox.listSnapshots(sdk).nextItems()).map(({ snapshotId }) => snapshotId);
    const [sourceId, source] = [...this.snapshots][target % this.snapshots.size] ?? [];
    const { sandboxId } = member.sandbox;
    const extra = [...listed.keys()].find((id) => !this.members.has(id));
    const extraSnapshot = snapshots.find((id) => !this.snapshots.has(id));

    if (operation === "pause") member.paused ||= listed.get(sandboxId) === "paused";
    if (operation === "resume") member.paused &&= listed.get(sandboxId) === "paused";
    if (operation === "kill" && !listed.has(sandboxId)) this.members.delete(sandboxId);
    if (operation === "delete" && !snapshots.includes(sourceId)) this.snapshots.delete(sourceId);
    if (operation === "snapshot" && extraSnapshot) this.snapshots.set(extraSnapshot, member.contents);
    if (extra && operation === "fork") this.add(await Sandbox.connect(extra, sdk), member.contents);
    if (extra && operation === "start") this.add(await Sandbox.connect(extra, sdk), source);

    const states = [...this.members].map(([id, { paused }]) => [id, paused ? "paused" : "running"] as const);
    expect(listed).toEqual(new Map(states));
    expect(snapshots.sort()).toEqual([...this.snapshots.keys()].sort());
    const running = [...this.members.values()].filter(({ paused }) => !paused);
    expect(await this.server.footprint()).toEqual({
      vms: running.length,
      // A disk, a rack, the system drive and the memory.
      devices: 4 * running.length,
      folders: running.length,
    });
    if (running.includes(member)) await this.check(member);
  }
}

test(`a walk of ${STEPS} steps from seed ${SEED} agrees with its model`, { timeout: 20_000 * STEPS }, async () => {
  await using server = await TestServer.start();
  const usage = async () => JSON.parse(await server.varve("df", "--json")).repository.totalBytes;
  const emptyBytes = await usage();
  const walk = new Walk(server);
  const first = await Sandbox.create({ ...server.sdk, timeoutMs: TIMEOUT_MS });
  await startKeeper(first);
  walk.add(first, {});

  const steps = await fc.sample(stepArbitrary, { seed: SEED, numRuns: STEPS, unbiased: true });
  for (const [index, step] of steps.entries()) {
    await walk.take(step).catch((cause) => {
      throw new Error(`Step ${index} failed: ${JSON.stringify(step)}\n${server.log}`, { cause });
    });
  }
  expect(walk.crashes).toBeGreaterThan(0);

  await server.varve("gc");
  for (const member of walk.members.values()) {
    await member.sandbox.connect();
    await walk.check(member);
  }
  for (const [id, contents] of walk.snapshots) {
    const sandbox = await Sandbox.create(id, server.sdk);
    await walk.check({ sandbox, contents, paused: false });
    await Promise.all([sandbox.kill(), Sandbox.deleteSnapshot(id, server.sdk)]);
  }
  await server.killAll();
  await eventually(async () => {
    await server.varve("gc");
    expect([await usage(), await readdir(join(server.directory, "blobs"))]).toEqual([emptyBytes, []]);
  });
});
