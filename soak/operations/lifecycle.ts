import assert from "node:assert/strict";
import { Sandbox } from "e2b";
import { type Client, LIFETIME_MS, type Member } from "../client.ts";
import { MEMORY, without } from "../contents.ts";
import { ask, unlessMissing } from "../http.ts";
import type { Operation } from "./operation.ts";

const EXPIRY_MS = 120_000;

async function pause(client: Client, keepMemory = true): Promise<Member> {
  const member = await client.running();
  const isPaused = async (): Promise<true | undefined> => (await client.stateOf(member)) === "paused" || undefined;
  assert.equal(await client.change(() => member.sandbox.pause({ ...client.sdk, keepMemory }), isPaused), true);
  member.state = "paused";
  if (keepMemory) return member;
  return Object.assign(member, { contents: without(member.contents, MEMORY), furnished: false });
}

async function resume(client: Client): Promise<void> {
  await client.resume([...client.members].find(({ state }) => state === "paused") ?? (await pause(client)));
}

async function fork(client: Client): Promise<void> {
  const parent = await client.running();
  const count = 1 + client.random.below(2);
  await client.makeRoom(count, parent);
  const request = async (): Promise<Sandbox[]> => {
    const results = await parent.sandbox.fork({ ...client.sdk, count, timeoutMs: LIFETIME_MS });
    const children = results.filter((result) => result instanceof Sandbox);
    if (children.length === 0) throw results[0];
    // Each child has its own result.
    for (const result of results) if (result instanceof Error) client.excuse(result, startedAt);
    return children;
  };
  const startedAt = performance.now();
  for (const sandbox of await client.change(request, () => client.strangers(count))) {
    const child = { ...parent, sandbox, contents: client.contentsOf(parent) };
    client.members.add(child);
    await client.verify(child);
  }
}

async function snapshot(client: Client): Promise<void> {
  const member = await client.running();
  const name = client.newName("snapshot");
  await client.change<unknown>(
    () => member.sandbox.createSnapshot({ ...client.sdk, name }),
    () => client.ask(`GET /snapshots/${name}`).catch(unlessMissing),
  );
  await client.addSource({ name, contents: client.contentsOf(member), isSnapshot: true });
}

async function restore(client: Client): Promise<void> {
  if (client.sources.size === 0) await snapshot(client);
  await client.create(client.random.pick([...client.sources]));
}

async function timeout(client: Client): Promise<void> {
  const member = await client.running();
  const route = `POST /sandboxes/${member.sandbox.sandboxId}/timeout`;
  // A repeat may find that the first has done its work.
  await client.call(() => client.ask(route, { timeout: 1 }).catch(unlessMissing));
  await client.until("it expired", EXPIRY_MS, async () => (await client.stateOf(member)) !== "running");
  assert.equal(await client.call(() => client.stateOf(member)), member.onTimeout === "pause" ? "paused" : undefined);
  if (member.onTimeout === "pause") member.state = "paused";
  else client.forget(member);
}

export async function lists(client: Client): Promise<void> {
  const states = [...client.members].map(({ sandbox, state }) => [sandbox.sandboxId, state] as const);
  assert.deepEqual(await client.call(() => client.listed()), new Map(states));
  const snapshots = await client.call(() => Sandbox.listSnapshots(client.sdk).nextItems());
  const expected = [...client.sources].filter(({ isSnapshot }) => isSnapshot).map(({ name }) => name);
  const listed = snapshots.map(({ names }) => /snapshot-\d+/.exec(names.join())?.[0]);
  assert.deepEqual(listed.sort(), expected.sort());
}

export const lifecycleOperations: Operation[] = [
  { name: "create", weight: 5, run: (client) => client.create() },
  { name: "pause", weight: 10, run: pause },
  { name: "disk-only pause", weight: 1, run: (client) => pause(client, false) },
  { name: "resume", weight: 6, run: resume },
  { name: "fork", weight: 5, run: fork },
  { name: "snapshot", weight: 6, run: snapshot },
  { name: "create from snapshot", weight: 4, run: restore },
  { name: "timeout", weight: 3, run: timeout },
  {
    name: "kill",
    weight: 3,
    run: async (client) => client.kill(client.random.pick([...client.members]) ?? (await client.create())),
  },
  { name: "lists", weight: 6, run: lists },
  { name: "gc", weight: 2, run: (client) => client.call(() => ask(client.world.server.sdk, "POST /varve/gc", {})) },
];
