import type { Runtime } from "@varve/runtime";
import { z } from "zod";
import { type Api, noContent } from "../control/api.ts";
import { HttpError } from "../control/errors.ts";
import { iso, time } from "../control/views.ts";
import { DEFAULT_TEAM, teamName } from "./caller.ts";
import type { Keyring } from "./keyring.ts";
import type { KeyRecord } from "./store.ts";

const KEYS_MAX = 10_000;

const keySchema = z.object({
  id: z.string(),
  name: z.string(),
  team: z.string(),
  admin: z.boolean(),
  mask: z.string(),
  createdAt: time,
});

const limit = z.int().min(0).nullish();
const quotaSchema = z.strictObject({ sandboxes: limit, cpuCount: limit, memoryMB: limit });
const usageSchema = z.object({ sandboxes: z.int(), cpuCount: z.int(), memoryMB: z.int() });
const teamSchema = z.object({ team: z.string(), keys: z.int(), quota: quotaSchema, running: usageSchema });

function keyView({ id, name, team, admin, suffix, createdAt }: KeyRecord): z.infer<typeof keySchema> {
  return { id, name, team, admin, mask: `e2b_...${suffix}`, createdAt: iso(createdAt) };
}

export function addKeyRoutes(api: Api, keyring: Keyring): void {
  const { store } = keyring;
  const config = { access: "admin" } as const;

  api.post(
    "/varve/keys",
    {
      config,
      schema: {
        summary: "Make a key, which is shown this once",
        body: z.strictObject({
          team: teamName.default(DEFAULT_TEAM),
          admin: z.boolean().default(false),
          name: z.string().max(200).default(""),
        }),
        response: { 201: keySchema.extend({ key: z.string() }) },
      },
    },
    async ({ body }, reply) => {
      if (store.keys.size >= KEYS_MAX) throw new HttpError(409, `There are ${KEYS_MAX} keys already. Revoke some.`);
      const { key, record } = await keyring.create(body);
      return reply.code(201).send({ ...keyView(record), key });
    },
  );

  api.get(
    "/varve/keys",
    {
      config,
      schema: {
        summary: "List keys",
        querystring: z.object({ team: teamName.optional() }),
        response: { 200: z.array(keySchema) },
      },
    },
    async ({ query }) => [...store.keys.values()].filter(({ team }) => team === (query.team ?? team)).map(keyView),
  );

  api.delete(
    "/varve/keys/:keyID",
    {
      config,
      schema: { summary: "Revoke a key", params: z.object({ keyID: z.string() }), response: { 204: noContent } },
    },
    async ({ params: { keyID } }, reply) => {
      if (!store.keys.has(keyID)) await store.catchUp?.(keyID);
      // Not repeated in the message: it may be a key, given by mistake.
      if (!store.keys.has(keyID)) throw new HttpError(404, "No key has that ID. See 'varve key ls'.");
      await store.setKey(keyID, undefined);
      return reply.code(204).send();
    },
  );
}

/** A team needs no making: it is there once a key, a quota or a sandbox names it. */
export function addTeamRoutes(api: Api, { store }: Keyring, { sandboxes }: Runtime): void {
  api.get(
    "/varve/teams",
    { schema: { summary: "List teams, with their quotas and use", response: { 200: z.array(teamSchema) } } },
    async ({ caller }) => {
      const keys = Map.groupBy(store.keys.values(), ({ team }) => team);
      const uses = sandboxes.teamUse();
      const others = caller.admin ? [...keys.keys(), ...store.quotas.keys(), ...uses.keys()] : [];
      return [...new Set([caller.team, ...others])].sort().map((team) => {
        const { memoryMiB: memoryMB, ...quota } = store.quotas.get(team) ?? {};
        const use = uses.get(team) ?? { sandboxes: 0, cpuCount: 0, memoryMiB: 0 };
        return {
          team,
          keys: keys.get(team)?.length ?? 0,
          quota: { ...quota, memoryMB },
          running: { sandboxes: use.sandboxes, cpuCount: use.cpuCount, memoryMB: use.memoryMiB },
        };
      });
    },
  );

  api.patch(
    "/varve/teams/:teamID/quota",
    {
      config: { access: "admin" },
      schema: {
        summary: "Change a team's quota. A null lifts a limit",
        params: z.object({ teamID: teamName }),
        body: quotaSchema,
        response: { 204: noContent },
      },
    },
    async ({ params: { teamID }, body }, reply) => {
      const changed = (given: number | null | undefined, kept: number | undefined): number | undefined =>
        given === undefined ? kept : (given ?? undefined);
      await store.changeQuota(teamID, (before) => ({
        sandboxes: changed(body.sandboxes, before.sandboxes),
        cpuCount: changed(body.cpuCount, before.cpuCount),
        memoryMiB: changed(body.memoryMB, before.memoryMiB),
      }));
      return reply.code(204).send();
    },
  );
}
