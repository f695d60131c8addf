// A disk can fill between any two commits. Each operation is run with room for none of its commits, then one, and so on.
import { mkdir, mkdtempDisposable } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { afterAll, afterEach, beforeAll, beforeEach, expect, test, vi } from "vitest";
import { eventually } from "../../../test/support/guests.ts";
import { whyNoMinio } from "../../../test/support/minio.ts";
import { seedRepository } from "../../../test/support/server.ts";
import { diskIsFull } from "../src/errors.ts";
import { Runtime } from "../src/runtime.ts";
import { Database } from "../src/store/database.ts";

const timeoutMs = 900_000;
/** For an operation that waits for space. */
const FULL_MS = 300;

vi.setConfig({ testTimeout: 400_000 });

const resources = new AsyncDisposableStack();
let runtime: Runtime;
let id: string;
let disk: { room: number; refused: PromiseWithResolvers<void> } | undefined;

function refuseCommitsPastRoom(): void {
  const { transaction } = Database.prototype;
  let isNested = false;
  vi.spyOn(Database.prototype, "transaction").mockImplementation(function (this: Database, work) {
    if (isNested || !disk) return transaction.call(this, work);
    const changes = () => this.get<{ count: number }>("select total_changes() as count")?.count;
    return transaction.call(this, () => {
      const before = changes();
      isNested = true;
      using _ = { [Symbol.dispose]: () => (isNested = false) };
      const result = work();
      if (changes() === before || !disk || disk.room-- > 0) return result;
      disk.refused.resolve();
      throw diskIsFull("the records", undefined);
    });
  });
}

beforeAll(async () => {
  const { path } = resources.use(await mkdtempDisposable(join(tmpdir(), "varve-commits-")));
  const [dataDirectory, shared] = [join(path, "data"), join(path, "shared")];
  await Promise.all([seedRepository(join(dataDirectory, "repository")), mkdir(shared)]);
  // rclone comes from the same place as MinIO.
  const workspaces = whyNoMinio() ? [] : [`files=${shared}`];
  runtime = resources.use(await Runtime.open({ dataDirectory, poolSize: 0, workspaces }));
  await runtime.volumes.create({ team: "default", name: "data", sizeMiB: 128 });
  refuseCommitsPastRoom();
});
beforeEach(async () => {
  ({ id } = await runtime.sandboxes.create({ template: "base", timeoutMs }));
});
afterEach(async () => {
  for (const sandbox of runtime.sandboxes.list()) await runtime.sandboxes.kill(sandbox.id);
});
afterAll(() => resources.disposeAsync());

async function sh(script: string): Promise<string> {
  const guest = await runtime.sandboxes.enter(id);
  const { stdout, stderr } = await guest.run(["/bin/sh", "-ec", script], { user: "root" });
  expect(stderr).toBe("");
  return stdout.trim();
}

/** What the server says, and what the guest sees. */
async function state() {
  const sandbox = runtime.sandboxes.find(id);
  const listing = "while read -r _ path _; do case $path in /mnt/*) echo $path; esac; done </proc/mounts";
  return {
    sandboxes: runtime.sandboxes.list().map((each) => each.state),
    snapshots: runtime.snapshots.known("kept")?.names,
    mounts: sandbox?.volumeMounts.map(({ path }) => path),
    guestMounts: sandbox?.state === "running" ? await sh(listing) : undefined,
  };
}

const holders = async () => (await runtime.volumes.list())[0].holders.length;

let writes = 0;
/** If the guest has the volume, checks its last write and makes the next. */
async function write(): Promise<void> {
  const sandbox = runtime.sandboxes.find(id);
  if (sandbox?.state !== "running" || sandbox.volumeMounts[0]?.name !== "data") return;
  const read = "echo 3 >/proc/sys/vm/drop_caches; cd /mnt/a; n=0; [ ! -e n ] || read -r n <n; echo $n";
  expect(await sh(`${read}; echo $((n + 1)) >n; sync`)).toBe(`${writes++}`);
}

/** `undo` brings back the state before the operation, which must happen wholly or be refused and change nothing. */
async function sweep(operation: () => Promise<unknown>, undo: () => Promise<unknown>): Promise<void> {
  const [before, holdersBefore] = [await state(), await holders()];
  await operation();
  const [after, holdersAfter] = [await state(), await holders()];
  expect(after).not.toEqual(before);
  for (let room = 0, wasRefused = true; wasRefused; room++) {
    await write();
    await undo();
    // So that the commits are the operation's own.
    await runtime.publishAll();
    await write();
    const own = { room, refused: Promise.withResolvers<void>() };
    disk = own;
    const outcome = Promise.allSettled([operation()]);
    await Promise.race([outcome, own.refused.promise.then(() => setTimeout(FULL_MS))]);
    disk = undefined;
    const [result] = await outcome;
    wasRefused = own.room < 0;
    const label = `with room for ${room} commits`;
    expect(wasRefused || room > 0, "It commits something").toBe(true);
    if (result.status === "rejected") {
      expect(result.reason, label).toMatchObject({ code: "STORAGE_FULL" });
      expect(await state(), label).toEqual(before);
      await eventually(async () => expect(await holders(), label).toBe(holdersBefore));
      await operation();
    }
    expect(await state(), label).toEqual(after);
    await eventually(async () => expect(await holders(), label).toBe(holdersAfter));
  }
}

const mount = (name: string, path = "/mnt/a") => runtime.sandboxes.mount(id, { name, path });
const unmount = (path = "/mnt/a") => runtime.sandboxes.unmount(id, path);

test("mounting a volume", () => sweep(() => mount("data"), unmount));

test("unmounting a volume", async () => {
  await mount("data");
  await sweep(unmount, () => mount("data"));
});

test("mounting a volume a second time, and undoing that", async () => {
  await mount("data");
  await sweep(
    () => mount("data", "/mnt/b"),
    () => unmount("/mnt/b"),
  );
  await sweep(
    () => unmount("/mnt/b"),
    () => mount("data", "/mnt/b"),
  );
});

test.skipIf(whyNoMinio())(`mounting and unmounting a workspace ${whyNoMinio() ?? ""}`, async () => {
  await sweep(() => mount("files"), unmount);
  await sweep(unmount, () => mount("files"));
});

test("pausing and resuming with a volume", async () => {
  const pause = () => runtime.sandboxes.pause(id);
  const resume = () => runtime.sandboxes.resume(id, { timeoutMs });
  await mount("data");
  await sweep(pause, resume);
  await sweep(resume, pause);
});

test("a snapshot with a volume, after another change of the machine's record", async () => {
  await mount("data");
  const snapshot = async () => {
    // This must not unpin what a refused capture has sealed.
    await mount("data", "/mnt/b").then(() => unmount("/mnt/b"));
    await runtime.sandboxes.snapshot(id, { name: "kept" });
  };
  await sweep(snapshot, () => runtime.snapshots.delete("kept"));
  await runtime.snapshots.delete("kept");
});

test("a fork with a volume", async () => {
  await mount("data");
  let childId = "";
  const fork = async () => {
    const [child] = await runtime.sandboxes.fork(id, { count: 1, timeoutMs });
    if (child.status === "rejected") throw child.reason;
    childId = child.value.id;
  };
  await sweep(fork, () => runtime.sandboxes.kill(childId));
});

test("creating and killing with a volume", async () => {
  const volumeMounts = [{ name: "data", path: "/mnt/a" }];
  const create = async () => {
    ({ id } = await runtime.sandboxes.create({ template: "base", timeoutMs, volumeMounts }));
  };
  const kill = () => runtime.sandboxes.kill(id);
  await kill();
  await sweep(create, kill);
  await sweep(kill, create);
});

test("giving a template a name", async () => {
  const base = await runtime.snapshots.get("base");
  const { tags } = runtime.builds;
  await sweep(
    () => tags.assign("kept", base.id, ["default"]),
    () => tags.remove("kept"),
  );
});
