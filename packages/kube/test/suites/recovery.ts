import { expect, test } from "vitest";
import { eventually, sh } from "../../../../test/support/guests.ts";
import { SYSTEM_NAMESPACE } from "../../../../test/support/kube.ts";
import { probesOf, Scrape } from "../../../../test/support/metrics.ts";
import { controllerOf, ownedBy } from "../../src/control/objects.ts";
import { CLAIM, POOL, SANDBOX } from "../../src/kinds.ts";
import { MARKS } from "../../src/varve/machines.ts";
import { startRelay } from "../support/relay.ts";
import { blueprint, CONTROLLER_ARGS, type World } from "../support/world.ts";

const LEASE = `/apis/coordination.k8s.io/v1/namespaces/${SYSTEM_NAMESPACE}/leases/varve-controller`;

export function recoveryTests(world: World): void {
  /** Saves the wait for a dead leader's lease. */
  const shortenLease = (): Promise<unknown> =>
    world.cluster.api.request("PATCH", LEASE, { spec: { leaseDurationSeconds: 1 } }, "application/merge-patch+json");

  test("a controller that is killed midway doubles and orphans nothing, and gives no sandbox to two claims", async () => {
    const space = await world.space();
    const counting = blueprint({ command: ["sh", "-c", "echo run >>/tmp/runs; exec sleep infinity"] });
    await space.pool("pool", 2, counting);
    await space.create(SANDBOX, "doomed", blueprint());
    await space.reaches(POOL, "pool", "PoolReady");
    await space.reaches(SANDBOX, "doomed");
    expect(await world.controller.signal("SIGTERM")).toBe(0);

    // What a leader leaves that dies between an adoption and the claim's status.
    const names = ["a", "b", "c"];
    const [first] = await Promise.all(
      names.map((name) => space.create(CLAIM, name, { warmPoolRef: { name: "pool" } })),
    );
    const [taken] = (await space.list(SANDBOX)).filter(controllerOf);
    await space.patch(SANDBOX, taken.metadata.name, { metadata: { ownerReferences: [ownedBy(CLAIM, first)] } });
    await space.patch(POOL, "pool", { spec: { replicas: 1 } });
    await space.create(SANDBOX, "brief", blueprint());
    await space.delete(SANDBOX, "doomed");

    // The next dies when Varve has made three machines and killed one, and it has heard of none of that.
    using relay = await startRelay(world.server.url, (route) => /^(POST \/v2\/sandboxes$|DELETE)/.test(route));
    await world.startController([], relay.url);
    await eventually(() => expect(relay.withheld.length).toBeGreaterThanOrEqual(4));
    await world.controller.signal("SIGKILL");
    const made = (await space.machines()).filter(({ metadata }) => metadata[MARKS.name] !== "brief");
    expect(made).toHaveLength(4);
    await space.patch(SANDBOX, "brief", { metadata: { finalizers: null } });
    await space.delete(SANDBOX, "brief");
    await shortenLease();
    await world.startController();

    const claims = await Promise.all(names.map((name) => space.reaches(CLAIM, name)));
    await space.reaches(POOL, "pool", "PoolReady");
    expect(claims[0].status?.sandbox?.name).toBe(taken.metadata.name);
    expect(new Set(claims.map(({ status }) => status?.sandbox?.sandboxID)).size).toBe(3);
    const ids = made.map(({ sandboxID }) => sandboxID).sort();
    await eventually(async () => {
      expect((await space.machines()).map(({ sandboxID }) => sandboxID).sort()).toEqual(ids);
      expect((await space.list(SANDBOX)).map(({ status }) => status?.sandboxID).sort()).toEqual(ids);
    });
    for (const { status } of claims) {
      const guest = await space.connect(status?.sandbox?.name ?? "");
      await eventually(async () => expect(await sh(guest, "cat /tmp/runs")).toBe("run"));
    }
  });

  test("a standby takes over from a frozen leader, which stops when it wakes, and a restart of the server ends no command", async () => {
    const space = await world.space();
    const frozen = world.controller;
    const standby = world.cluster.controller(world.server, CONTROLLER_ARGS);
    await space.create(SANDBOX, "box", blueprint({ command: ["sleep", "infinity"] }));
    const { status } = await space.reaches(SANDBOX, "box");
    await standby.logged("Waiting for the Lease");
    expect((await fetch(`${probesOf(standby)}/ready`)).status).toBe(200);
    const [leading, waiting] = [await Scrape.of(frozen), await Scrape.of(standby)];
    await leading.lint();
    expect([leading, waiting].map((scrape) => scrape.sum("varve_controller_leader"))).toEqual([1, 0]);

    frozen.child.kill("SIGSTOP");
    world.controller = standby;
    await shortenLease();
    await standby.logged("The controller leads");
    expect(await frozen.signal("SIGCONT")).toBe(1);
    expect(frozen.log).toContain("stops so that only one acts");

    await world.server.signal("SIGKILL");
    await space.reaches(SANDBOX, "box", "ReconcilerError", "Cannot reach Varve");
    await world.server.launch();
    const after = await space.reaches(SANDBOX, "box");
    expect(after.status).toMatchObject({ sandboxID: status?.sandboxID, container: status?.container });
  });

  test("a team's key is refused at the start", async () => {
    const { key } = (await (await world.server.request("POST", "/varve/keys", { team: "a" })).json()) as {
      key: string;
    };
    const controller = world.cluster.controller({ url: world.server.url, apiKey: key });
    await controller.exited;
    expect([controller.child.exitCode, controller.log]).toEqual([1, expect.stringContaining("an admin key")]);
  });
}
