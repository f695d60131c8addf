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
import { keys } from "../src/repository/documents.ts";
import { Runtime } from "../src/runtime.ts";
import { Templates } from "../src/snapshots/templates.ts";
import { Database } from "../src/store/database.ts";
import { MachineRecords } from "../src/store/machine-records.ts";
import { openStore, type Store } from "../src/store/store.ts";

vi.mock("../src/store/store.ts", { spy: true });

const timeoutMs = 900_000;
/** For an operation that waits for space. */
const FULL_MS = 300;

vi.setConfig({ testTimeout: 400_000 });

const resources = new AsyncDisposableStack();
let runtime: Runtime;
let open: () => Promise<Runtime>;
let store: Store;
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
  open = async () => {
    const opened = await Runtime.open({ dataDirectory, poolSize: 0, workspaces });
    store = await vi.mocked(openStore).mock.results.at(-1)?.value;
    return opened;
  };
  runtime = await open();
  resources.defer(() => runtime[Symbol.asyncDispose]());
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
    names: ["kept", "kept:second"].filter((name) => runtime.snapshots.known(name)),
    mounts: sandbox?.volumeMounts.map(({ path }) => path),
    guestMounts: sandbox?.state === "running" ? await sh(listing) : undefined,
  };
}

/** The volume's document and the records on the disk come to say what the server does. */
const settled = (label: string) =>
  eventually(async () => {
    const isMounted = runtime.sandboxes.find(id)?.volumeMounts[0]?.name === "data";
    expect((await runtime.volumes.list())[0].holders, label).toHaveLength(Number(isMounted));
    for (const row of store.database.all<{ id: string; body: string }>("select * from machines"))
      expect(JSON.parse(row.body).content, label).toEqual(store.machines.get(row.id)?.content);
  });

let writes = 0;
/** If the guest has the volume, checks its last write and makes the next. */
async function write(): Promise<void> {
  const sandbox = runtime.sandboxes.find(id);
  if (sandbox?.state !== "running" || sandbox.volumeMounts[0]?.name !== "data") return;
  const read = "echo 3 >/proc/sys/vm/drop_caches; cd /mnt/a; n=0; [ ! -e n ] || read -r n <n; echo $n";
  expect(await sh(`${read}; echo $((n + 1)) >n; sync`)).toBe(`${writes++}`);
}

/**
 * `undo` brings back the state before the operation, which must happen wholly or be refused and change nothing. With
 * `restarts`, the server stops before there is space again.
 */
async function sweep(operation: () => Promise<unknown>, undo: () => Promise<unknown>, { restarts = false } = {}) {
  const before = await state();
  await operation();
  const after = await state();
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
    await (restarts ? outcome : Promise.race([outcome, own.refused.promise.then(() => setTimeout(FULL_MS))]));
    wasRefused = own.room < 0;
    if (restarts) await Promise.allSettled([runtime[Symbol.asyncDispose]()]);
    disk = undefined;
    if (restarts) runtime = await open();
    const [result] = await outcome;
    const label = `with room for ${room} commits`;
    expect(wasRefused || room > 0, "It commits something").toBe(true);
    if (result.status === "rejected") {
      expect(result.reason, label).toMatchObject({ code: "STORAGE_FULL" });
      expect(await state(), label).toEqual(before);
      await settled(label);
      await operation();
    }
    expect(await state(), label).toEqual(after);
    await settled(label);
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
  await mount("files");
  await sweep(
    () => runtime.sandboxes.unmount(id, "/mnt/a", { force: true }),
    () => mount("files"),
    { restarts: true },
  );
});

test.skipIf(whyNoMinio())(`a workspace in use outlasts a restart on a full disk ${whyNoMinio() ?? ""}`, async () => {
  await mount("files");
  await sh("cd /mnt/a; setsid sleep 9999 >/dev/null 2>&1 &");
  // Enough to record the intent, and not that the guest refused it.
  disk = { room: 1, refused: Promise.withResolvers() };
  await expect(unmount()).rejects.toMatchObject({ code: "CONFLICT" });
  await Promise.allSettled([runtime[Symbol.asyncDispose]()]);
  disk = undefined;
  const saving = vi.spyOn(MachineRecords.prototype, "save").mockImplementation(() => {
    throw diskIsFull("the records", undefined);
  });
  runtime = await open();
  // It waits until the new server has settled the mount.
  await expect(unmount("/mnt/other")).rejects.toMatchObject({ code: "NOT_FOUND" });
  saving.mockRestore();
  expect(await state()).toMatchObject({ mounts: ["/mnt/a"], guestMounts: "/mnt/a" });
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

test("a snapshot with a volume, and a restart before its seals are on record", async () => {
  await mount("data");
  const remove = () => runtime.snapshots.delete("kept");
  await sweep(() => runtime.sandboxes.snapshot(id, { name: "kept" }), remove, { restarts: true });
  await remove();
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

test("giving a template two names", async () => {
  const base = await runtime.snapshots.get("base");
  const { tags } = runtime.builds;
  await sweep(
    () => tags.assign("kept", base.id, ["default", "second"]),
    () => tags.remove("kept"),
  );
});

test("names that reach the repository only in part all stand", async () => {
  const { objects } = store.repository;
  const put = objects.put.bind(objects);
  const putting = vi
    .spyOn(objects, "put")
    .mockImplementation((key, bytes) => (key.includes("second") ? Promise.reject(new Error("down")) : put(key, bytes)));
  await runtime.builds.tags.remove("kept");
  await runtime.builds.tags.assign("kept", (await runtime.snapshots.get("base")).id, ["default", "second"]);
  expect((await state()).names).toEqual(["kept", "kept:second"]);
  expect(runtime.snapshots.known("kept:second")?.safety.published).toBe(false);
  putting.mockRestore();
  await eventually(() => expect(runtime.snapshots.known("kept:second")?.safety.published).toBe(true));
});

test("a restart removes a template that its server published and never named, and no other", async () => {
  const obtaining = vi.spyOn(Templates.prototype, "obtain");
  await runtime.sandboxes.create({ template: "base", timeoutMs });
  const templates = obtaining.mock.contexts[0] as Templates;
  const draft = { team: "default", recipe: "any", content: (await templates.obtain("base")).content };
  const [nameless, named] = [await templates.publish(draft), await templates.publish(draft)];
  await templates.name(named, ["named"]);
  expect(store.snapshots.toBeNamed()).toEqual([nameless.id]);
  // As if another server were about to name it.
  const foreign = "f".repeat(nameless.id.length);
  const { objects } = store.repository;
  await objects.put(keys.snapshot(foreign), (await objects.get(keys.snapshot(named.id))) as Uint8Array);
  await runtime.snapshots.get(foreign);

  await runtime[Symbol.asyncDispose]();
  runtime = await open();
  await store.removals.drain();
  const kept = (await store.repository.objects.list("snapshots/")).map(({ key }) => key);
  expect([nameless.id, named.id, foreign].map((each) => kept.includes(keys.snapshot(each)))).toEqual([
    false,
    true,
    true,
  ]);
  expect(store.snapshots.get(nameless.id)).toBeUndefined();
  expect(store.snapshots.toBeNamed()).toEqual([]);
});
