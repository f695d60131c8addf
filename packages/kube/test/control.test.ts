import { once } from "node:events";
import { createServer, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { KubeConfig } from "@kubernetes/client-node";
import { pino } from "pino";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { eventually } from "../../../test/support/guests.ts";
import { Informer } from "../src/control/informer.ts";
import { KubeClient } from "../src/control/kube-client.ts";
import { Leadership } from "../src/control/leadership.ts";
import type { Kind, KubeObject } from "../src/control/objects.ts";
import { type Work, WorkQueue } from "../src/control/work-queue.ts";
import { nameHash } from "../src/kinds.ts";

const THING: Kind = { apiVersion: "v1", kind: "Thing", plural: "things" };
const log = pino({ enabled: false });

function untilTestEnds(): AbortSignal {
  const stop = new AbortController();
  onTestFinished(() => stop.abort());
  return stop.signal;
}

/** An API server that fails as the test says. */
async function clientOf(answer: (query: URLSearchParams, response: ServerResponse) => void): Promise<KubeClient> {
  const server = createServer(({ url = "" }, response) => answer(new URLSearchParams(url.split("?")[1]), response));
  await once(server.listen(0, "127.0.0.1"), "listening");
  onTestFinished(() => server.close().closeAllConnections());
  const config = new KubeConfig();
  const address = `http://127.0.0.1:${(server.address() as AddressInfo).port}`;
  config.loadFromClusterAndUser({ name: "test", server: address, skipTLSVerify: true }, { name: "test" });
  return new KubeClient(config);
}

const thing = (name: string, version: number, uid = name): KubeObject => ({
  metadata: { name, uid, resourceVersion: `${version}`, creationTimestamp: "" },
});

describe("an informer", () => {
  test.each(["event", "status"])(
    "lists again, page by page, when an %s says that its watch has expired",
    async (how) => {
      const watched: (string | null)[] = [];
      const kube = await clientOf((query, response) => {
        const page = (items: KubeObject[], metadata: object): void =>
          void response.end(JSON.stringify({ items, metadata }));
        if (query.has("watch")) {
          if (watched.push(query.get("resourceVersion")) > 1) response.flushHeaders();
          else if (how === "status") response.writeHead(410).end();
          else response.write(`${JSON.stringify({ type: "ERROR", object: { code: 410, message: "too old" } })}\n`);
        } else if (watched.length === 0) page([thing("gone", 1), thing("reborn", 2)], { resourceVersion: "5" });
        else if (query.get("continue")) page([thing("new", 8)], { resourceVersion: "10" });
        else page([thing("reborn", 7, "other")], { resourceVersion: "10", continue: "more" });
      });
      const informer = new Informer(kube, THING);
      const changes: string[] = [];
      informer.onChange((after, before) => changes.push(after ? `+${after.metadata.uid}` : `-${before?.metadata.uid}`));
      void informer.run(untilTestEnds(), log);
      await eventually(() => expect(watched).toEqual(["5", "10"]));
      expect(changes).toEqual(["+gone", "+reborn", "-reborn", "+other", "+new", "-gone"]);
    },
  );

  test("never goes back to an older state, nor revives what was deleted", async () => {
    const informer = new Informer(await clientOf(() => {}), THING);
    const byVersion = informer.index(({ metadata }) => metadata.resourceVersion);
    for (const version of [2, 10, 9]) informer.absorb(thing("a", version));
    expect(["2", "9", "10"].map((version) => byVersion(version).length)).toEqual([0, 0, 1]);
    informer.forget(thing("a", 12));
    informer.absorb(thing("a", 11));
    expect([informer.all(), byVersion("10")]).toEqual([[], []]);
  });
});

describe("a work queue", () => {
  function queueOf(work: Work): WorkQueue {
    vi.useFakeTimers();
    onTestFinished(() => void vi.useRealTimers());
    const queue = new WorkQueue(work);
    queue.start(untilTestEnds());
    return queue;
  }

  test("runs a key once at a time, and once more for all that came meanwhile", async () => {
    const first = Promise.withResolvers<undefined>();
    const work = vi.fn(() => first.promise);
    const queue = queueOf(work);
    for (let count = 0; count < 3; count++) {
      queue.add("a/one");
      await vi.advanceTimersByTimeAsync(5000);
    }
    expect(work).toHaveBeenCalledTimes(1);
    first.resolve(undefined);
    await vi.advanceTimersByTimeAsync(5000);
    expect(work).toHaveBeenCalledTimes(2);
  });

  test("retries ever more rarely, up to a minute apart", async () => {
    const times: number[] = [];
    queueOf(() => Promise.reject(times.push(Date.now()))).add("a/bad");
    await vi.advanceTimersByTimeAsync(600_000);
    const gaps = times.slice(1).map((time, index) => time - times[index]);
    expect(gaps[0]).toBeLessThanOrEqual(100);
    expect(gaps.slice(10).map((gap) => gap >= 45_000 && gap <= 60_000)).toEqual(gaps.slice(10).map(() => true));
    expect(gaps.length).toBeGreaterThan(15);
  });

  test("lets no work that hangs, however much, hold up another group", async () => {
    const started: string[] = [];
    const queue = queueOf((key) => new Promise(() => started.push(key)));
    for (let index = 0; index < 1000; index++) queue.add(`noisy/${index}`);
    await vi.advanceTimersByTimeAsync(0);
    queue.add("quiet/one");
    await vi.advanceTimersByTimeAsync(1000);
    expect(started).toContain("quiet/one");
    expect(started.length).toBeLessThan(100);
  });
});

test("a leader that is cut off stops acting", async () => {
  let requests = 0;
  const kube = await clientOf((_query, response) => {
    if (++requests <= 2) response.writeHead(requests === 1 ? 404 : 201).end("{}");
    else response.destroy();
  });
  await using leadership = new Leadership(kube, { namespace: "a", name: "lease" }, 3000, log);
  await leadership.acquire();
  await once(leadership.signal, "abort");
  await expect(new KubeClient(kube.config, leadership).get(THING, { name: "a" })).rejects.toThrow("could not renew");
});

test("a name's hash is FNV-1a", () =>
  expect(["", "a", "foobar"].map(nameHash)).toEqual(["811c9dc5", "e40c292c", "bf9cf968"]));
