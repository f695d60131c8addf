import { once } from "node:events";
import { mkdtempDisposable } from "node:fs/promises";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";
import { credentials, loadPackageDefinition, Metadata, status } from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";
import { pino } from "pino";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { z } from "zod";
import { selfSigned } from "../../../test/support/certificate.ts";
import { TestEtcd, whyNoEtcd } from "../../../test/support/etcd.ts";
import { eventually } from "../../../test/support/guests.ts";
import { freePort } from "../../oci-lazy/test/support/registry.ts";
import { Etcd, put, remove, unchanged } from "../src/etcd/etcd.ts";
import { Mirror } from "../src/etcd/mirror.ts";
import { Bindings } from "../src/node/bindings.ts";
import { Seat } from "../src/node/seat.ts";
import { BINDINGS, folder, LOADS, MEMBERS, NODES, OWNED } from "../src/records.ts";
import { openScheduler, serveScheduler } from "../src/scheduler/index.ts";
import { loadOf, nodeOf, VMM } from "./support/nodes.ts";

const skipped = whyNoEtcd();
const access = { token: "0123456789abcdef" };
const logger = pino({ enabled: false });
const BOOT = { memoryMiB: 512, layers: [] };
const NOTES = folder("notes", z.object({ text: z.string() }));
const memberOf = (name: string, fenced = false) => ({ epoch: "e", name, timeoutMs: 60_000, fenced });

/** Signed by itself, and kept in the files `cert` and `key`. */
test.skipIf(skipped)(
  skipped ?? "etcd is reached with a client certificate and a login, also after it restarts",
  async () => {
    await using folder = await mkdtempDisposable(join(tmpdir(), "varve-etcd-tls-"));
    const { cert, key } = await selfSigned(folder.path);
    await using server = await TestEtcd.start();
    const port = await freePort();
    const restart = async () => {
      await server.stop();
      await server.launch({
        "listen-client-urls": `${server.url},https://127.0.0.1:${port}`,
        "cert-file": join(folder.path, "tls.pem"),
        "key-file": join(folder.path, "tls.key"),
        "trusted-ca-file": join(folder.path, "tls.pem"),
        "client-cert-auth": "true",
      });
    };
    for (const command of [
      "user add root:unused",
      "user grant-role root root",
      "user add varve:secret",
      "role add varve",
      "role grant-permission varve --prefix readwrite /varve/",
      "user grant-role varve varve",
      "auth enable",
    ])
      await server.etcdctl(...command.split(" "));
    await restart();
    const settings = {
      endpoints: [`https://localhost:${port}`],
      ca: cert,
      cert,
      key,
      user: "varve",
      password: "secret",
    };
    using etcd = new Etcd(settings);
    await using mirror = new Mirror(etcd, NOTES);
    const lease = await etcd.grant(60);
    for (const text of ["before", "after"]) {
      if (text === "after") await restart();
      await eventually(async () => expect(await etcd.renew(lease)).toBe(true));
      await eventually(() => etcd.transact([], [put(NOTES, "a", { text }, lease)]));
      await eventually(() => expect(mirror.values.get("a")).toEqual({ text }));
    }
    for (const [change, cause] of [
      [{ password: "wrong" }, /authentication failed/],
      [{ prefix: "/other" }, /permission denied/],
      [{ cert: undefined, key: undefined }, /cannot be reached/],
    ] as const) {
      using refused = new Etcd({ ...settings, ...change });
      await expect(refused.get(NOTES, "a")).rejects.toThrow(cause);
    }
  },
);

describe.skipIf(skipped)(skipped ?? "with a real etcd", () => {
  let server: TestEtcd;
  beforeAll(async () => {
    server = await TestEtcd.start();
  });
  afterAll(() => server?.[Symbol.asyncDispose]());
  const settingsOf = (prefix: string) => ({ endpoints: [server.url], prefix });

  test("a mirror follows changes, and makes up for an outage, a compaction and a wipe", async () => {
    using etcd = new Etcd(settingsOf("/mirror"));
    const write = (key: string, text?: string) =>
      eventually(() => etcd.transact([], [text ? put(NOTES, key, { text }) : remove(NOTES, key)]));
    await write("a", "1");
    await server.etcdctl("put", "/mirror/notes/later", '{"v":2,"text":"x"}');
    await using mirror = new Mirror(etcd, NOTES);
    const holds = (texts: object) =>
      eventually(() =>
        expect(Object.fromEntries([...mirror.values].map(([key, { text }]) => [key, text]))).toEqual(texts),
      );
    await holds({ a: "1" });
    await expect(etcd.get(NOTES, "later")).rejects.toThrow(/later release/);
    await write("b", "2");
    await holds({ a: "1", b: "2" });

    await server.stop();
    await expect(etcd.get(NOTES, "a")).rejects.toMatchObject({ code: "CLUSTER_UNAVAILABLE" });
    expect([etcd.reachable, mirror.values.size]).toEqual([false, 2]);
    await server.launch();
    await write("a");
    await server.etcdctl("compact", `${await write("c", "3")}`);
    await holds({ b: "2", c: "3" });

    await server.stop({ wipe: true });
    await server.launch();
    await write("d", "4");
    await holds({ d: "4" });
  });

  test("a listing has every page, and a dead member of several costs nothing but a retry", async () => {
    using etcd = new Etcd({ prefix: "/pages", endpoints: [server.url, "http://127.0.0.1:1"] });
    const batch = (at: number) => Array.from({ length: 100 }, (_, index) => put(NOTES, `${at}-${index}`, { text: "" }));
    for (let at = 0; at < 51; at++) await etcd.transact([], batch(at));
    expect(new Set((await etcd.list(NOTES)).entries.map(({ key }) => key)).size).toBe(5100);
  });

  test("one of two nodes gets a pause, and a fenced node can write nothing", async () => {
    using etcd = new Etcd(settingsOf("/owners"));
    const seated = async (id: string) => {
      const revision = (await etcd.transact([], [put(MEMBERS, id, memberOf(id))])) as number;
      return new Bindings(Object.assign(new Seat(etcd, id), { connected: true, taken: { lease: "", revision } }));
    };
    const [a, b, c] = [await seated("a"), await seated("b"), await seated("c")];
    const paused = { team: "default", state: "paused", pause: "p" } as const;
    expect([await a.add("s", paused), await b.add("s", paused)]).toEqual([true, false]);
    const seen = await Promise.all([b.find("s"), c.find("s")]);
    const taken = await Promise.all(seen.map((found) => found?.take()));
    expect(taken.toSorted()).toEqual([false, true]);
    expect(await a.record("s", { team: "default", state: "running" })).toBe(false);
    const [winner, id] = taken[0] ? ([b, "b"] as const) : ([c, "c"] as const);
    expect((await etcd.list(OWNED)).entries.map(({ key }) => key)).toEqual([`${id}/s`]);

    await etcd.transact([], [put(MEMBERS, id, memberOf(id, true))]);
    await expect(winner.record("s", undefined)).rejects.toMatchObject({ code: "CLUSTER_UNAVAILABLE" });
    expect((await etcd.get(BINDINGS, "s"))?.value).toEqual({ ...paused, node: id });
    expect(await etcd.transact([unchanged(BINDINGS, "s", 0)], [])).toBeUndefined();
  });

  test("the service answers over TLS, follows leases, and looks up from memory without etcd", async () => {
    await using folder = await mkdtempDisposable(join(tmpdir(), "varve-scheduler-"));
    const tls = await selfSigned(folder.path);
    using etcd = new Etcd(settingsOf("/service"));
    await using scheduler = await openScheduler({ etcd: settingsOf("/service"), access, logger });
    await using service = await serveScheduler({ scheduler, access, logger, tls, host: "127.0.0.1", port: 0 });
    const remotes = ["http://127.0.0.1:1", `https://localhost:${service.port}`];
    await using remote = await openScheduler({ remotes, access: { ...access, ca: tls.cert }, logger });
    await expect(remote.schedule(BOOT, { exclude: [] })).rejects.toMatchObject({ code: "NODE_FULL" });

    const lease = await etcd.grant(60);
    const binding = { node: "a", team: "acme", state: "paused", pause: "p", shelvedUntil: 2 ** 41 } as const;
    await etcd.transact(
      [],
      [
        put(MEMBERS, "a", memberOf("a")),
        put(NODES, "a", nodeOf("a"), lease),
        put(LOADS, "a", loadOf(), lease),
        put(BINDINGS, "s", binding),
      ],
    );
    expect(await eventually(() => remote.schedule({ ...BOOT, vmm: VMM }, { exclude: [] }))).toEqual({
      id: "a",
      url: "http://a.invalid",
    });
    await expect(remote.schedule({ ...BOOT, vmm: { ...VMM, name: "qemu" } }, { exclude: [] })).rejects.toMatchObject({
      code: "SNAPSHOT_INCOMPATIBLE",
    });
    expect([await remote.lookUp("s"), await remote.lookUp("none")]).toEqual([binding, undefined]);

    const definition = loadSync(join(import.meta.dirname, "../proto/scheduler.proto"));
    const { Scheduler } = loadPackageDefinition(definition).varve.scheduler.v1;
    const stock = new Scheduler(`localhost:${service.port}`, credentials.createSsl(Buffer.from(tls.cert)), {
      "grpc.enable_http_proxy": 0,
    });
    using _stock = { [Symbol.dispose]: () => stock.close() };
    const list = (token: string) =>
      promisify(stock.listNodes).call(stock, {}, Metadata.fromHttp2Headers({ "x-varve-cluster-token": token }));
    expect(await list(access.token)).toMatchObject({ nodes: [{ id: "a", alive: true }] });
    await expect(list("x".repeat(16))).rejects.toMatchObject({ code: status.UNAUTHENTICATED });
    await using trustless = await openScheduler({ remotes: remotes.slice(1), access, logger });
    await expect(trustless.listNodes()).rejects.toThrow(/self.signed/);

    await etcd.revoke(lease);
    await eventually(async () =>
      expect(await remote.listNodes()).toMatchObject([{ id: "a", alive: false, url: "http://a.invalid" }]),
    );
    await expect(remote.schedule(BOOT, { exclude: [] })).rejects.toMatchObject({ code: "NODE_FULL" });
    await server.stop();
    expect(await remote.lookUp("s")).toEqual(binding);
    await expect(remote.lookUp("none")).rejects.toMatchObject({ code: "CLUSTER_UNAVAILABLE" });
  });
});

test("a listed node that falls silent gets no work, and is still listed", async () => {
  const node = createServer((_request, response) =>
    response.end(JSON.stringify({ node: nodeOf("a"), load: loadOf(), layers: "" })),
  );
  await once(node.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${(node.address() as AddressInfo).port}`;
  await using scheduler = await openScheduler({ nodes: [url], access, logger });
  expect(await scheduler.schedule(BOOT, { exclude: [] })).toEqual({ id: "a", url });
  node.close().closeAllConnections();
  await eventually(async () => expect(await scheduler.listNodes()).toMatchObject([{ id: "a", alive: false }]));
  await expect(scheduler.schedule(BOOT, { exclude: [] })).rejects.toMatchObject({ code: "NODE_FULL" });
});
