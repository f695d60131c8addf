import { Sandbox as Guest } from "e2b";
import { expect, test } from "vitest";
import { eventually, sh } from "../../../../test/support/guests.ts";
import { conditionOf, isTrue, timestamp } from "../../src/control/conditions.ts";
import { controllerOf } from "../../src/control/objects.ts";
import { ANNOTATIONS, CLAIM, LABELS, POOL, SANDBOX, TEMPLATE } from "../../src/kinds.ts";
import { blueprint, type World } from "../support/world.ts";

const MANIFESTS = `
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxTemplate
metadata: { name: worker }
spec:
  podTemplate:
    metadata:
      labels: { app: worker }
    spec:
      runtimeClassName: gvisor
      automountServiceAccountToken: false
      containers:
        - name: main
          image: varve://base
          command: [sleep, infinity]
          env: [{ name: GREETING, value: hello }]
---
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxWarmPool
metadata: { name: workers }
spec:
  sandboxTemplateRef: { name: worker }
`;

const claimManifest = (name: string): string => `
apiVersion: extensions.agents.x-k8s.io/v1beta1
kind: SandboxClaim
metadata: { name: ${name} }
spec:
  warmPoolRef: { name: workers }
  additionalPodMetadata:
    labels: { sandbox.users.io/job: ${name} }
`;

const from = (name: string, more: object = {}): object => ({ warmPoolRef: { name }, ...more });

export function claimTests(world: World): void {
  test("a claim takes a warm sandbox, which the SDK uses, which suspends with its processes, and which goes with it", async () => {
    const space = await world.space();
    await space.apply(MANIFESTS);
    await space.kubectl("scale", "swp/workers", "--replicas=2");
    await eventually(async () => expect((await space.get(POOL, "workers"))?.status?.readyReplicas).toBe(2));
    const warm = (await space.machines()).map(({ sandboxID }) => sandboxID);

    await space.apply(`${claimManifest("first")}---${claimManifest("second")}`);
    await space.kubectl("wait", "--for=condition=Ready", "sandboxclaim", "--all", "--timeout=90s");
    const bound = (await space.list(CLAIM)).map(({ status }) => status?.sandbox);
    expect(bound.map((one) => one?.sandboxID).sort()).toEqual(warm.sort());
    const { name = "", sandboxID = "" } = bound[0] ?? {};
    const adopted = await space.reaches(SANDBOX, name);
    expect(controllerOf(adopted)).toMatchObject({ kind: "SandboxClaim", name: "first" });
    expect(adopted.metadata.labels?.[LABELS.pool]).toBeUndefined();
    expect(adopted.spec.podTemplate.metadata?.labels).toEqual({ app: "worker", "sandbox.users.io/job": "first" });
    await eventually(async () => expect(await space.machines()).toHaveLength(4));
    await space.patch(POOL, "workers", { spec: { replicas: 0 } });
    await eventually(async () => expect(await space.machines()).toHaveLength(2));
    expect((await space.get(CLAIM, "first"))?.metadata.annotations?.[ANNOTATIONS.sandbox]).toBe(name);
    const table = await space.kubectl("get", "sandboxclaims,sandboxes,swp");
    expect(table).toMatch(new RegExp(`/first +True +${name} +${sandboxID} +DependenciesReady`));
    expect(table).toMatch(new RegExp(`/${name} +True +DependenciesReady +${sandboxID} +0 `));
    expect(table).toMatch(/\/workers +0 +0 +worker +PoolReady/);

    const keyOf = async (team: string): Promise<string> =>
      ((await (await world.server.request("POST", "/varve/keys", { team })).json()) as { key: string }).key;
    const stranger = { ...world.server.sdk, apiKey: await keyOf("strangers") };
    await expect(Guest.connect(sandboxID, stranger)).rejects.toThrow(/not found/);
    const guest = await Guest.connect(sandboxID, { ...world.server.sdk, apiKey: await keyOf(space.name) });
    const pid = await sh(guest, "SECRET=in-memory sleep 1000 >/dev/null 2>&1 & echo $!");

    await space.kubectl("patch", "sandbox", name, "--type=merge", "-p", '{"spec":{"operatingMode":"Suspended"}}');
    await space.kubectl("wait", "--for=condition=Suspended", `sandbox/${name}`, "--timeout=90s");
    await space.reaches(CLAIM, "first", "SandboxSuspended");
    expect((await guest.getInfo()).state).toBe("paused");
    await space.patch(SANDBOX, name, { spec: { operatingMode: "Running" } });
    await space.reaches(CLAIM, "first");
    expect(await sh(guest, `echo $GREETING; grep -ao 'SECRET=[a-z-]*' /proc/${pid}/environ`)).toBe(
      "hello\nSECRET=in-memory",
    );
    expect((await space.get(SANDBOX, name))?.status?.container).toMatchObject({
      pid: adopted.status?.container?.pid,
      restartCount: 0,
    });
    expect(await space.kubectl("events", "--for", `sandbox/${name}`)).toContain("SandboxSuspended");

    await space.kubectl("delete", "sandboxclaims,swp,sandboxtemplates", "--all", "--cascade=foreground");
    expect([await space.list(SANDBOX), await space.machines()]).toEqual([[], []]);
    await eventually(async () => expect(await world.server.footprint()).toMatchObject({ vms: 0 }));
  });

  test("a claim waits for its pool and its template, and adds only what that allows", async () => {
    const space = await world.space();
    await space.create(CLAIM, "own", from("pool", { env: [{ name: "MODE", value: "claimed" }] }));
    await space.reaches(CLAIM, "own", "WarmPoolNotFound");
    await space.create(POOL, "pool", { replicas: 0, sandboxTemplateRef: { name: "plain" } });
    await space.reaches(CLAIM, "own", "TemplateNotFound");
    await space.create(TEMPLATE, "plain", blueprint({ env: [{ name: "MODE", value: "plain" }] }));
    await space.reaches(CLAIM, "own", "EnvVarsInjectionRejected", "Disallowed");
    await space.create(CLAIM, "labelled", from("pool", { additionalPodMetadata: { labels: { app: "x" } } }));
    await space.reaches(CLAIM, "labelled", "InvalidMetadata", "sandbox.users.io");
    await space.create(
      CLAIM,
      "stored",
      from("pool", { volumeClaimTemplates: [{ metadata: { name: "a" }, spec: {} }] }),
    );
    await space.reaches(CLAIM, "stored", "VolumeClaimTemplatesError");

    await space.patch(TEMPLATE, "plain", { spec: { envVarsInjectionPolicy: "Allowed" } });
    await space.reaches(CLAIM, "own", "EnvVarsInjectionRejected", '"MODE"');
    await space.patch(TEMPLATE, "plain", { spec: { envVarsInjectionPolicy: "Overrides" } });
    await space.reaches(CLAIM, "own");
    expect((await space.get(SANDBOX, "own"))?.metadata.labels?.[LABELS.launchType]).toBe("cold");
    expect(await sh(await space.connect("own"), "echo $MODE")).toBe("claimed");
  });

  test("claims end at their time, or after their command, as their policy says", async () => {
    const space = await world.space();
    await space.pool("idle", 0);
    await space.pool("job", 0, blueprint({ command: ["true"] }, { restartPolicy: "OnFailure" }));
    await space.create(CLAIM, "kept", from("idle"));
    await space.create(CLAIM, "job", from("job"));
    await space.create(
      CLAIM,
      "late",
      from("none", { lifecycle: { shutdownTime: timestamp(Date.now() + 1500), shutdownPolicy: "DeleteForeground" } }),
    );
    await space.reaches(CLAIM, "kept");
    expect(isTrue(await space.reaches(CLAIM, "job", "PodSucceeded"), "Finished")).toBe(true);

    await space.patch(CLAIM, "kept", { spec: { lifecycle: { shutdownTime: timestamp(Date.now() + 1000) } } });
    await space.patch(CLAIM, "job", { spec: { lifecycle: { ttlSecondsAfterFinished: 1, shutdownPolicy: "Delete" } } });
    expect((await space.reaches(CLAIM, "kept", "ClaimExpired")).status?.sandbox).toBeUndefined();
    await Promise.all([
      space.gone(CLAIM, "job"),
      space.gone(CLAIM, "late"),
      space.gone(SANDBOX, "job"),
      space.gone(SANDBOX, "kept"),
    ]);
    expect(await space.machines()).toEqual([]);
  });

  test("a template's egress rules apply to what runs, and its pod to new members", async () => {
    const space = await world.space();
    await space.pool("pool", 1);
    await space.reaches(POOL, "pool", "PoolReady");
    const [{ sandboxID }] = await space.machines();
    const network = async (): Promise<object> => (await world.server.get(`/sandboxes/${sandboxID}`)).network;
    expect(await network()).toMatchObject({
      allowPublicTraffic: false,
      denyOut: expect.arrayContaining(["10.0.0.0/8"]),
    });

    const egress = [{ to: [{ ipBlock: { cidr: "203.0.113.0/24", except: ["203.0.113.128/25"] } }] }];
    const wanted = { allowOut: ["203.0.113.0/25"], denyOut: ["0.0.0.0/0"] };
    await space.patch(TEMPLATE, "pool", {
      spec: { networkPolicy: { egress }, ...blueprint({ env: [{ name: "NEW", value: "1" }] }) },
    });
    await eventually(async () => expect(await network()).toMatchObject(wanted));
    await world.server.request("PUT", `/sandboxes/${sandboxID}/network`, {});
    await eventually(async () => expect(await network()).toMatchObject(wanted));

    await space.patch(TEMPLATE, "pool", { spec: { networkPolicy: { egress: [{ ports: [{ port: 443 }] }] } } });
    await space.patch(POOL, "pool", { spec: { updateStrategy: { type: "Recreate" } } });
    await space.reaches(POOL, "pool", "UnsupportedField", "spec.networkPolicy.egress[0].ports");
    expect(await network()).toMatchObject(wanted);

    await space.patch(TEMPLATE, "pool", { spec: { networkPolicy: { egress } } });
    await space.reaches(POOL, "pool", "PoolReady");
    await eventually(async () =>
      expect((await space.machines()).map((one) => one.sandboxID === sandboxID)).toEqual([false]),
    );
    const [member] = await space.list(SANDBOX);
    const guest = await space.connect(member.metadata.name);
    expect(await sh(guest, "echo $NEW")).toBe("1");

    await space.patch(TEMPLATE, "pool", { spec: { networkPolicyManagement: "Unmanaged" } });
    await space.patch(SANDBOX, member.metadata.name, { spec: { shutdownPolicy: "Delete" } });
    const isSeen = async (): Promise<unknown> =>
      conditionOf(await space.reaches(SANDBOX, member.metadata.name), "Ready")?.observedGeneration;
    await eventually(async () => expect(await isSeen()).toBe(2));
    expect((await guest.getInfo()).network).toMatchObject(wanted);
  });

  test("a ResourceQuota and the team's quota both hold, until they are raised", async () => {
    const space = await world.space();
    const setQuota = (sandboxes: number) =>
      world.server.request("PATCH", `/varve/teams/${space.name}/quota`, { sandboxes });
    await setQuota(1);
    await space.kubectl("create", "quota", "few", "--hard=count/sandboxes.agents.x-k8s.io=2");
    await space.kubectl("wait", "quota/few", "--for=jsonpath={.status.used}", "--timeout=90s");
    await space.pool("pool", 0);
    await space.create(CLAIM, "a", from("pool"));
    await space.reaches(CLAIM, "a");
    await space.create(CLAIM, "b", from("pool"));
    const overTeam = await space.reaches(CLAIM, "b", "QuotaExceeded");
    expect(conditionOf(overTeam, "Ready")?.message).toContain(space.name);
    await space.create(CLAIM, "c", from("pool"));
    await space.reaches(CLAIM, "c", "QuotaExceeded", "exceeded quota: few");
    expect([(await space.list(SANDBOX)).length, (await space.machines()).length]).toEqual([2, 1]);

    await setQuota(3);
    await space.kubectl("delete", "quota", "few");
    await Promise.all([space.reaches(CLAIM, "b"), space.reaches(CLAIM, "c")]);
  });
}
