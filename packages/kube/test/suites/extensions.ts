import { hostname } from "node:os";
import { Sandbox as Guest } from "e2b";
import { expect, test } from "vitest";
import { eventually, sh } from "../../../../test/support/guests.ts";
import { SYSTEM_NAMESPACE } from "../../../../test/support/kube.ts";
import { VOLUME_SET } from "../../src/claim-volumes/volume-sets.ts";
import type { Kind } from "../../src/control/objects.ts";
import { IMAGE_CACHE } from "../../src/image-cache/reconciler.ts";
import { CLAIM, POOL, SANDBOX } from "../../src/kinds.ts";
import { SNAPSHOT, SNAPSHOT_CLASS } from "../../src/snapshots/kinds.ts";
import type { Mount } from "../../src/varve/volumes.ts";
import { startRelay } from "../support/relay.ts";
import { blueprint, type Space, type World } from "../support/world.ts";

const SLEEPER = { name: "main", image: "varve://base", command: ["sleep", "infinity"] };
const FROM_POOL = { warmPoolRef: { name: "pool" } };
const OF_BOX = { sandboxRef: { name: "box" } };

const withSet = (name: string): object => ({ annotations: { "varve.dev/volume-set": name } });
const manifest = ({ apiVersion, kind }: Kind, name: string, spec: object, metadata: object = {}): string =>
  JSON.stringify({ apiVersion, kind, metadata: { name, ...metadata }, spec });

export function extensionTests(world: World): void {
  async function makeVolumes({ name: team }: Space, ...names: string[]): Promise<void> {
    const headers = { "x-api-key": world.server.apiKey, "x-team-id": team, "content-type": "application/json" };
    for (const name of names) {
      const body = JSON.stringify({ name, sizeMB: 128 });
      expect((await fetch(`${world.server.url}/volumes`, { method: "POST", headers, body })).status).toBe(201);
    }
  }

  async function mountsOf(sandboxId = ""): Promise<string[]> {
    const mounts: Mount[] = (await world.server.get(`/sandboxes/${sandboxId}`)).volumeMounts;
    return mounts.map(({ name, path }) => `${name}:${path}`).sort();
  }

  async function snapshotsOf(space: Space): Promise<{ snapshotID: string; memory: boolean }[]> {
    return (await world.server.get("/snapshots")).filter(({ team }: { team: string }) => team === space.name);
  }

  test("schemas refuse what can never work, and name the field", async () => {
    const bad = [
      manifest(SNAPSHOT, "a", { ...OF_BOX, maxAge: "a week" }),
      manifest(SNAPSHOT_CLASS, "a", { maxCount: 0 }),
      manifest(IMAGE_CACHE, "a", { images: [] }),
      manifest(VOLUME_SET, "a", { mounts: [{ mountPath: "relative" }] }),
      manifest(VOLUME_SET, "b", { mounts: [{ mountPath: "/a", subPath: "../b" }] }),
      manifest(VOLUME_SET, "c", { mounts: [{ mountPath: "/a" }, { mountPath: "/a" }] }),
    ];
    const { stdout, stderr } = await world.cluster.tryKubectl(["create", "-f", "-"], bad.join("\n"));
    expect(stdout).toBe("");
    for (const cause of ["spec.maxAge", "spec.maxCount", "spec.images", "].mountPath", "].subPath", "Duplicate"])
      expect(stderr).toContain(cause);
  });

  test("a claim swaps a volume behind a fixed path and mounts another, in a warm sandbox, or is told why not", async () => {
    const space = await world.space();
    await makeVolumes(space, "starter", "alice", "notes");
    await space.create(VOLUME_SET, "defaults", { mounts: [{ mountPath: "/work", volume: "starter", readOnly: true }] });
    await space.pool("pool", 1, { podTemplate: { metadata: withSet("defaults"), spec: { containers: [SLEEPER] } } });
    await space.reaches(POOL, "pool", "PoolReady");
    const [{ sandboxID: warm }] = await space.machines();
    expect(await mountsOf(warm)).toEqual(["starter:/work"]);

    const mounts = [
      { mountPath: "/work", volume: "alice", subPath: "project" },
      { mountPath: "/notes", volume: "notes" },
    ];
    await space.apply(manifest(VOLUME_SET, "alice", { mounts }) + manifest(CLAIM, "job", FROM_POOL, withSet("alice")));
    expect((await space.reaches(CLAIM, "job")).status?.sandbox?.sandboxID).toBe(warm);
    expect(await mountsOf(warm)).toEqual(["alice:/work", "notes:/notes"]);
    const guest = await Guest.connect(warm, world.server.sdk);
    await sh(guest, "echo kept >/work/file");

    await world.server.request("POST", `/sandboxes/${warm}/volumes`, { name: "notes", path: "/by-hand" });
    await space.patch(CLAIM, "job", { metadata: withSet("later") });
    await space.reaches(CLAIM, "job", "VolumeSetNotFound", '"later"');
    await space.create(VOLUME_SET, "later", { mounts: [{ mountPath: "/all", volume: "misspelt" }] });
    await space.reaches(CLAIM, "job", "FailedMount", "misspelt at /all");
    await space.patch(VOLUME_SET, "later", { spec: { mounts: [{ mountPath: "/all", volume: "alice" }] } });
    await space.reaches(CLAIM, "job");
    expect(await mountsOf(warm)).toEqual(["alice:/all", "notes:/by-hand", "starter:/work"]);
    expect(await sh(guest, "cat /all/project/file")).toBe("kept");
    await space.patch(VOLUME_SET, "defaults", { spec: { claimPolicy: "FixedPaths" } });
    await space.reaches(CLAIM, "job", "MountNotAllowed", "/all");
  });

  test("a claim starts from a snapshot with its memory and its one command, and the snapshot goes with its object", async () => {
    const space = await world.space();
    await space.pool("pool", 0, blueprint(SLEEPER));
    await space.create(CLAIM, "source", FROM_POOL);
    await space.create(CLAIM, "copy", FROM_POOL, { annotations: { "varve.dev/snapshot": "first" } });
    await space.reaches(CLAIM, "copy", "SnapshotNotFound", '"first"');
    const guestOf = async (name: string): Promise<Guest> =>
      space.connect((await space.reaches(CLAIM, name)).status?.sandbox?.name ?? "");
    await sh(await guestOf("source"), "echo remembered >/dev/shm/note");

    await space.apply(manifest(SNAPSHOT, "first", { sandboxRef: { kind: "SandboxClaim", name: "source" } }));
    const { status } = await space.reaches(SNAPSHOT, "first", "Captured");
    const copy = await guestOf("copy");
    expect(await sh(copy, "cat /dev/shm/note; pgrep -c -x sleep")).toBe("remembered\n1");
    expect(await space.kubectl("get", "sbsnap", "-o=wide")).toMatch(
      new RegExp(`first +source +True +Captured .*${status?.snapshotID}`),
    );
    expect(await space.kubectl("get", "events", "--field-selector=involvedObject.name=first")).toContain("Captured");

    await space.kubectl("delete", "sbsnap/first");
    expect(await snapshotsOf(space)).toEqual([]);
    expect(await sh(copy, "cat /dev/shm/note")).toBe("remembered");
  });

  test("a class keeps the newest snapshots, ends them by age, and retains their data if it says so", async () => {
    const space = await world.space();
    const applyClass = (spec: object): Promise<string> => space.apply(manifest(SNAPSHOT_CLASS, "one", spec));
    const spec = { ...OF_BOX, snapshotClassName: "one" };
    await space.create(SNAPSHOT, "old", spec);
    await space.reaches(SNAPSHOT, "old", "SnapshotClassNotFound", '"one"');
    await applyClass({ maxCount: 1 });
    await space.reaches(SNAPSHOT, "old", "SandboxNotFound", '"box"');
    await space.create(SANDBOX, "box", blueprint());
    await space.reaches(SNAPSHOT, "old", "Captured");
    await space.create(SNAPSHOT, "new", { ...spec, memory: false });
    const { status } = await space.reaches(SNAPSHOT, "new", "Captured");
    await space.gone(SNAPSHOT, "old");
    const kept = [{ snapshotID: status?.snapshotID, memory: false }];
    expect(await snapshotsOf(space)).toMatchObject(kept);

    await applyClass({ maxAge: "1s", deletionPolicy: "Retain" });
    await space.gone(SNAPSHOT, "new");
    expect(await snapshotsOf(space)).toMatchObject(kept);
  });

  test("the next controller adopts a killed one's capture and finishes its swap, and no capture is left behind", async () => {
    const space = await world.space();
    await makeVolumes(space, "before", "after");
    const setOf = (volume: string): object => ({ mounts: [{ mountPath: "/work", volume }] });
    await space.create(VOLUME_SET, "set", setOf("before"));
    await space.create(SANDBOX, "swapped", blueprint(), withSet("set"));
    await space.create(SANDBOX, "box", blueprint());
    const [swapped, box] = [await space.reaches(SANDBOX, "swapped"), await space.reaches(SANDBOX, "box")];
    await world.controller.signal("SIGTERM");

    await space.patch(VOLUME_SET, "set", { spec: setOf("after") });
    const { metadata } = await space.create(SNAPSHOT, "one", OF_BOX);
    using relay = await startRelay(world.server.url, (route) => /^POST .*\/snapshots$|^DELETE .*\/volumes/.test(route));
    await world.startController([], relay.url);
    await eventually(() => expect(relay.withheld).toHaveLength(2));
    await world.controller.signal("SIGKILL");
    const [{ snapshotID }] = await snapshotsOf(space);
    expect(await mountsOf(swapped.status?.sandboxID)).toEqual([]);
    await world.cluster.kubectl(["--namespace", SYSTEM_NAMESPACE, "delete", "lease/varve-controller"]);
    await world.startController();

    expect((await space.reaches(SNAPSHOT, "one", "Captured")).status?.snapshotID).toBe(snapshotID);
    await eventually(async () => expect(await mountsOf(swapped.status?.sandboxID)).toEqual(["after:/work"]));
    // What an even earlier leader's request leaves, if it arrives only now.
    const late = { name: `kube-${metadata.uid}-late`, memory: false };
    expect((await world.server.request("POST", `/sandboxes/${box.status?.sandboxID}/snapshots`, late)).status).toBe(
      201,
    );
    await space.kubectl("delete", "sbsnap/one");
    expect(await snapshotsOf(space)).toEqual([]);
  });

  test("an image cache makes the template that a sandbox then needs no registry for, past an image that is missing", async () => {
    const space = await world.space();
    const { image, pullSecret } = world.registry;
    const resources = { limits: { memory: "256Mi" } };
    const images = [{ image: `${image}-missing` }, { image, resources }];
    const spec = { images, imagePullSecrets: [{ name: "pull" }], nodeNames: [hostname()] };
    await space.apply(pullSecret + manifest(IMAGE_CACHE, "tools", spec));
    expect((await space.reaches(IMAGE_CACHE, "tools", "ErrImagePull", "spec.images[0]")).status).toMatchObject({
      chosenNodes: 1,
      warmNodes: 0,
      images: [{ warmNodes: 0, problem: expect.any(String) }, { warmNodes: 1 }],
    });
    await space.patch(IMAGE_CACHE, "tools", { spec: { images: images.slice(1), nodeSelector: { pool: "other" } } });
    await space.reaches(IMAGE_CACHE, "tools", "NoNodes");
    await space.patch(IMAGE_CACHE, "tools", { spec: { nodeSelector: null } });
    await space.reaches(IMAGE_CACHE, "tools", "Warm");
    expect(await space.kubectl("get", "imc")).toMatch(/tools +True +Warm +1 +1 +1/);

    await space.delete(IMAGE_CACHE, "tools");
    await space.create(SANDBOX, "box", blueprint({ image, resources, imagePullPolicy: "Never" }));
    await space.reaches(SANDBOX, "box");
  });
}
