import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { Sandbox } from "e2b";
import * as fc from "fast-check";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { z } from "zod";
import { eventually } from "../../../../test/support/guests.ts";
import { TestServer } from "../../../../test/support/server.ts";
import { requestsFor } from "./arbitraries.ts";
import { type Json, made, type Operation, operationsOf, type Send, sender, serveOnLoopback } from "./support.ts";
import { type Belongings, belongingsOf, visitsTo } from "./visits.ts";

const cleanup = new AsyncDisposableStack();
let server: TestServer;
let operations: Operation[];
let admin: Send;
/** A registry that has nothing, and counts who asks. */
const registry = { host: "", requests: 0 };

interface Team {
  readonly key: string;
  readonly send: Send;
}

async function newTeam(team: string): Promise<Team> {
  const { key } = await made(admin("POST /varve/keys", { team }));
  return { key, send: sender(server, key) };
}

const create = (send: Send, fields: object = {}) => send("POST /v2/sandboxes", { templateID: "base", ...fields });

beforeAll(async () => {
  const empty = await serveOnLoopback((_request, response) => {
    registry.requests++;
    response.writeHead(404).end();
  });
  registry.host = cleanup.use(empty).host;
  server = cleanup.use(await TestServer.start());
  admin = sender(server, server.apiKey);
  operations = await operationsOf(server);
});
afterAll(() => cleanup.disposeAsync());

describe("every route", () => {
  let owner: Team;
  let stranger: Team;
  let theirs: Belongings;
  beforeAll(async () => {
    [owner, stranger] = [await newTeam("red"), await newTeam("blue")];
    theirs = await belongingsOf(owner.send, admin);
    const { templateID, buildID } = theirs;
    await made(owner.send(`POST /v2/templates/${templateID}/builds/${buildID}`, { fromTemplate: "base" }));
    await eventually(async () =>
      expect(await made(owner.send(`GET /templates/${templateID}/builds/${buildID}/status`))).toMatchObject({
        status: "ready",
      }),
    );
  });
  afterAll(() => server.killAll());

  test("is visited below", () => {
    const visited = new Set(visitsTo(theirs).map(({ route }) => route));
    expect([...visited].sort()).toEqual(operations.map(({ route }) => route).sort());
    const open = operations.filter(({ access }) => access === "open").map(({ route }) => route);
    expect(open.sort()).toEqual(["GET /health", "GET /openapi.json", "HEAD /health"]);
  });

  test("refuses no key and a wrong key", async () => {
    const wrong = `${owner.key.slice(0, -1)}${owner.key.endsWith("0") ? "1" : "0"}`;
    for (const { route, request, body, expected } of visitsTo(theirs)) {
      for (const key of [undefined, wrong]) {
        const { status } = await sender(server, key)(request, body, key ? { authorization: `Bearer ${key}` } : {});
        expect(status === 401, `${route} gave ${status}`).toBe(expected !== "open");
      }
    }
  });

  test("keeps one team's objects from another's key", async () => {
    const secrets = new RegExp(
      [theirs.sandboxID, theirs.snapshotID, theirs.accessToken, "red/", "kept-volume"].join("|"),
    );
    for (const { route, request, body, expected } of visitsTo(theirs)) {
      const answer = await stranger.send(request, body, { authorization: `Bearer ${stranger.key}` });
      if (typeof expected === "number") expect(answer.status, route).toBe(expected);
      else expect(answer.status, route).toBeLessThan(300);
      if (answer.status < 300) expect(JSON.stringify(answer.body), route).not.toMatch(secrets);
    }
    const never = "a".repeat(20);
    const refusal = async (id: string) => (await stranger.send(`GET /sandboxes/${id}`)).body.message.replace(id, "");
    expect(await refusal(theirs.sandboxID)).toBe(await refusal(never));
    expect((await stranger.send("GET /sandboxes", undefined, { "x-team-id": "red" })).status).toBe(403);
    expect((await admin(`GET /sandboxes/${theirs.sandboxID}`, undefined, { "x-team-id": "blue" })).status).toBe(404);
    expect((await made(admin(`GET /sandboxes/${theirs.sandboxID}`))).team).toBe("red");
  });

  test("and so does envd, also of a sandbox that did not ask to be secure", async () => {
    const { sandboxID, envdAccessToken: theirToken } = await made(
      stranger.send("POST /sandboxes", { templateID: "base" }),
    );
    const read = async (send: Send, id: string, token: string) =>
      (
        await send("GET /files?path=/etc/passwd", undefined, {
          "e2b-sandbox-id": id,
          "e2b-sandbox-port": "49983",
          "x-access-token": token,
        })
      ).status;
    expect(await read(stranger.send, theirs.sandboxID, theirToken)).toBe(401);
    expect(await read(owner.send, sandboxID, theirs.accessToken)).toBe(401);
    expect(await read(stranger.send, sandboxID, theirToken)).toBe(200);
    await expect(Sandbox.connect(theirs.sandboxID, { ...server.sdk, apiKey: stranger.key })).rejects.toThrow(
      /not found/,
    );
  });

  // Or the refusals above might only show that the requests were wrong.
  test("serves the same requests to those who may make them", async () => {
    for (const { route, request, body, expected, proof } of visitsTo(theirs)) {
      const isAdmins = operations.find((operation) => operation.route === route)?.access === "AdminKey";
      const answer = await (isAdmins ? admin : owner.send)(
        proof?.request ?? request,
        proof?.body ?? body,
        proof?.headers,
      );
      expect([401, 403, 404], `${route}: ${answer.body.message}`).not.toContain(answer.status);
      if (expected === "hidden")
        expect(JSON.stringify(answer.body), route).toMatch(new RegExp(`${theirs.sandboxID}|red/|kept-volume`));
    }
  });
});

test("two teams use one name, and neither can take the other's or delete a built-in template", async () => {
  const teams = { one: await newTeam("one"), two: await newTeam("two") };
  for (const [name, { send }] of Object.entries(teams)) {
    const { sandboxID } = await made(create(send));
    const snapshot = await made(send(`POST /sandboxes/${sandboxID}/snapshots`, { name: "work" }));
    expect(snapshot).toMatchObject({ team: name, names: [`${name}/work`] });
    expect((await made(send("GET /snapshots/work"))).snapshotID).toBe(snapshot.snapshotID);
    expect((await send(`POST /sandboxes/${sandboxID}/snapshots`, { name: "three/work" })).status).toBe(400);
    expect((await send("DELETE /templates/base")).status).toBe(403);
    const [{ sandbox: child }] = await made(send(`POST /sandboxes/${sandboxID}/fork`));
    expect((await made(send(`GET /sandboxes/${child.sandboxID}`))).team).toBe(name);
  }
  await server.killAll();
});

test("only an admin reaches the server's files and its neighbours", async () => {
  const { send } = await newTeam("curious");
  for (const image of [
    `oci:${server.directory}`,
    `docker-archive:${server.directory}/keys.json`,
    `${registry.host}/image`,
  ]) {
    expect((await send("POST /sandboxes-cold", { image })).status, image).toBe(403);
    expect((await send("POST /varve/pull", { image, name: "x" })).body, image).toContain('{"error":{"code":403');
  }
  for (const destination of [`oci:${server.directory}/out`, `docker://${registry.host}/image`]) {
    expect((await send("POST /varve/export", { snapshot: "base", destination })).body).toContain(
      '{"error":{"code":403',
    );
  }
  expect(registry.requests).toBe(0);
});

test("keys and quotas are managed from the command line, and outlive a crash", async () => {
  const key = await server.varve("key", "create", "acme", "--name", "ci");
  expect(key).toMatch(/^e2b_[0-9a-f]{40}$/);
  await server.varve("team", "quota", "acme", "--sandboxes", "1", "--memory", "64GiB");
  const send = sender(server, key);
  const outcomes = await Promise.all([create(send), create(send)]);
  expect(outcomes.map(({ status }) => status).sort()).toEqual([201, 429]);

  await server.crashAndRestart();
  const refusal = await create(send);
  expect([refusal.status, refusal.headers.get("should-retry")]).toEqual([429, "false"]);
  expect(await made(send("GET /varve/teams"))).toMatchObject([
    { quota: { sandboxes: 1, memoryMB: 65_536 }, running: { sandboxes: 1 } },
  ]);
  for (const [quota, unit] of [
    [{ sandboxes: null, cpuCount: 1 }, "CPUs"],
    [{ cpuCount: null, memoryMB: 128 }, "memory"],
  ] as const) {
    await made(admin("PATCH /varve/teams/acme/quota", quota));
    expect((await create(send)).body).toMatchObject({ code: 429, message: expect.stringContaining(unit) });
  }

  const listing = await server.varve("key", "ls", "acme");
  const [{ id, name }] = JSON.parse(listing);
  expect(name).toBe("ci");
  expect(listing + server.log + (await readFile(join(server.directory, "keys.json"), "utf8"))).not.toContain(
    key.slice(4, -4),
  );
  await server.varve("key", "revoke", id.slice(0, 8));
  expect((await send("GET /sandboxes")).status).toBe(401);
  const second = await made(admin("POST /varve/keys", { admin: true }));
  expect(await made(sender(server, second.key)("GET /sandboxes"))).toHaveLength(1);
  await server.killAll();
});

test("no request makes the server fail, and every reply is as the document says", async () => {
  const { send } = await newTeam("fuzz");
  await made(admin("PATCH /varve/teams/fuzz/quota", { sandboxes: 2 }));
  const { sandboxID, snapshotID, volumeID, volumeToken, templateID, buildID } = await belongingsOf(send, admin);
  // No request may name a registry beyond this machine.
  const images = [`${registry.host}/image`, "oci:/nonexistent", 1];
  const hints = {
    pinned: {
      image: images,
      fromImage: images,
      destination: images,
      fromImageRegistry: [undefined],
      login: [undefined],
      from: [{ template: "none" }, ...images],
    },
    likely: {
      ...{ sandboxID: [sandboxID], snapshotID: [snapshotID], volumeID: [volumeID], buildID: [buildID] },
      ...{
        templateID: ["base", "kept", templateID],
        name: ["kept", "kept-volume", "other"],
        path: ["/mnt/a", "/", "a"],
      },
    },
  };
  // What ends an object comes last, so that the other routes meet it alive.
  const rank = ({ route }: Operation) => (route.startsWith("DELETE") ? 2 : Number(/\/(pause|timeout)$/.test(route)));
  const checkers = new Map<Json, z.ZodType>();
  const checkerOf = (schema: Json): z.ZodType => {
    const checker = checkers.get(schema) ?? z.fromJSONSchema(schema);
    checkers.set(schema, checker);
    return checker;
  };
  const logged = server.log.length;
  for (const operation of operations.toSorted((a, b) => rank(a) - rank(b))) {
    const property = fc.property(requestsFor(operation, hints), async ({ route, body }) => {
      const headers = { authorization: `Bearer ${volumeToken}` };
      const answer = await (operation.access === "AdminKey" ? admin : send)(route, body, headers);
      expect(answer.status, JSON.stringify(answer.body)).toBeLessThan(500);
      if (typeof answer.body === "string") expect(answer.body).not.toContain('{"error":{"code":5');
      if (answer.status < 400) expect(Object.keys(operation.responses)).toContain(`${answer.status}`);
      const schema: Json = operation.responses[answer.status] ?? (answer.status >= 400 && operation.responses.default);
      if (schema && answer.body !== "") checkerOf(schema).parse(answer.body);
      // Or the quota would answer all later creates.
      const created = answer.headers.get("x-agentenv-sandbox-id");
      if (created) await send(`DELETE /sandboxes/${created}`);
    });
    const isCostly = /\/(fork|snapshots|gc|df|diff)$|^GET \/nodes|volumecontent/.test(operation.route);
    const numRuns = Number(process.env.FUZZ_RUNS ?? 1) * (isCostly ? 2 : 10);
    await fc.assert(property, { seed: Number(process.env.FUZZ_SEED ?? 8), numRuns, endOnFailure: true });
  }
  expect(server.log.slice(logged)).not.toMatch(/A request failed/);
  await server.killAll();
  expect((await server.footprint()).vms).toBe(0);
});
