import { Sandbox } from "e2b";
import { afterAll, beforeAll, expect, test } from "vitest";
import { DISK, MEMORY, sh } from "./contents.ts";
import { lists } from "./operations/lifecycle.ts";
import { Soak } from "./soak.ts";
import { startWorld, type World } from "./world.ts";

const CLIENTS = 2;

let world: World;
let soak: Soak;
beforeAll(async () => {
  world = await startWorld(CLIENTS);
  soak = new Soak(world, { seed: "1", durationMs: 10_000, clients: CLIENTS, thinkMs: 0, log: () => {} });
});
afterAll(() => world?.[Symbol.asyncDispose]());

test("a short soak has every operation and every fault, and finds nothing", { timeout: 900_000 }, async () => {
  await soak.run();
  expect(soak.findings).toEqual([]);
  expect([...soak.done.keys()]).toEqual(expect.arrayContaining(soak.operations.map(({ name }) => name)));
  expect(soak.injected.size).toBe(4);
});

test("its checks fail on what is done behind the model's back", { timeout: 300_000 }, async () => {
  const client = await soak.newClient(CLIENTS);
  const member = await client.create();
  const { sandbox } = member;
  for (const path of [`${DISK}/a`, `${MEMORY}/a`]) {
    // Seed 8 is nine zeros.
    member.contents = new Map([[path, 8]]);
    await expect(client.verify(member), "a missing file").rejects.toThrow(path);
    await sh(sandbox, `head -c 9 /dev/zero >${path}`);
    await client.verify(member);
    await sh(sandbox, `printf 1 1<>${path}`);
    await expect(client.verify(member), "a changed byte").rejects.toThrow(path);
    await sh(sandbox, `rm ${path}`);
  }
  member.contents = new Map();
  await sandbox.updateNetwork({ allowInternetAccess: false });
  await expect(client.verify(member)).rejects.toThrow("offline");
  await lists(client);
  await sandbox.createSnapshot();
  await expect(lists(client)).rejects.toThrow(/deep-equal/);
  await expect(client.call(() => Sandbox.create("missing", client.sdk))).rejects.toThrow(/missing/);

  // The sandbox and its snapshot stand for what a server might fail to free.
  await expect
    .poll(async () => new Set((await soak.leaks(0)).map((leak) => /^leaked (\w+)/.exec(leak)?.[1])), {
      timeout: 90_000,
    })
    .toEqual(new Set(["process", "descriptor", "mount", "namespace", "cgroup", "layer", "folder"]));
});
