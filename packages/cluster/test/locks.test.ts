import { describe, expect, test } from "vitest";
import { TestEtcd, whyNoEtcd } from "../../../test/support/etcd.ts";
import { Etcd } from "../src/etcd/etcd.ts";
import { Locks } from "../src/once/locks.ts";

const skipped = whyNoEtcd();

describe.skipIf(skipped)(skipped ?? "locks", () => {
  test("have one holder at a time, pass on when that dies, and outlast an outage for the patient", async () => {
    await using server = await TestEtcd.start();
    using etcd = new Etcd({ endpoints: [server.url] });
    const { signal } = new AbortController();
    let [inside, most] = [0, 0];
    const visit = async (node: string): Promise<void> => {
      await using _lock = await new Locks(etcd, node).take("work", { signal });
      most = Math.max(most, ++inside);
      await server.etcdctl("endpoint", "health");
      inside--;
    };
    await Promise.all(["a", "b", "c"].map(visit));
    expect(most).toBe(1);

    const dying = new Etcd({ endpoints: [server.url] });
    await using _lost = await new Locks(dying, "dying", 2).take("work", { signal });
    const impatient = new AbortController();
    const refused = new Locks(etcd, "a").take("work", { signal: impatient.signal, onWait: () => impatient.abort() });
    await expect(refused).rejects.toMatchObject({ name: "AbortError" });
    await using _taken = await new Locks(etcd, "b").take("work", { signal, onWait: () => dying[Symbol.dispose]() });
    expect(await server.etcdctl("get", "--prefix", "/varve/locks/")).toContain('"node":"b"');

    await server.stop();
    const patient = new Locks(etcd, "a").take("more", { signal, patient: true });
    await expect(new Locks(etcd, "b").take("more", { signal })).rejects.toMatchObject({ code: "CLUSTER_UNAVAILABLE" });
    await server.launch();
    await using _late = await patient;
  });
});
