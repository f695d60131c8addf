// E2B's volumes, and Varve's routes that mount them in a running sandbox.
import type { VolumeInfo } from "@varve/runtime";
import type { FastifyRequest } from "fastify";
import { z } from "zod";
import { type Api, domainFor, noContent, type RouteContext } from "../control/api.ts";
import { HttpError } from "../control/errors.ts";
import { sandboxParameter } from "../control/requests.ts";
import { iso, time } from "../control/views.ts";
import { type Caller, owns, teamFilter } from "../keys/caller.ts";
import { ownSandbox } from "../keys/sandboxes.ts";
import { addContentRoutes } from "./content-routes.ts";
import { flag, guestPath, volumeParameter as params, volumeMountSchema, volumeName } from "./requests.ts";

const done = { 204: noContent };

const volumeSchema = z
  .object({
    volumeID: z.string(),
    name: z.string(),
    team: z.string(),
    createdAt: time,
    sizeMB: z.int(),
    storedBytes: z.int().describe("What its published layers take in the repository"),
    published: z.boolean().describe("The repository has all of it, which is never so while a sandbox writes it"),
    sandboxes: z.array(z.object({ sandboxID: z.string(), readOnly: z.boolean() })),
  })
  .meta({ id: "Volume" });

const withTokenSchema = volumeSchema.extend({ token: z.string(), domain: z.string() }).meta({ id: "VolumeAndToken" });

function view(volume: VolumeInfo): z.infer<typeof volumeSchema> {
  const { id: volumeID, name, team, sizeMiB: sizeMB, storedBytes, published } = volume;
  const sandboxes = volume.holders.map(({ sandboxId: sandboxID, readOnly }) => ({ sandboxID, readOnly }));
  return {
    volumeID,
    name,
    team,
    createdAt: iso(volume.createdAt),
    sizeMB,
    storedBytes,
    published,
    sandboxes,
  };
}

export function addVolumeRoutes(api: Api, context: RouteContext): void {
  const { volumes, sandboxes } = context.runtime;
  /** Without a domain an SDK would send the token to E2B's cloud. */
  const withToken = (request: FastifyRequest, volume: VolumeInfo) => ({
    ...view(volume),
    token: volume.token,
    domain: domainFor(context, request),
  });
  const own = async ({ caller, params }: { caller: Caller; params: { volumeID: string } }): Promise<VolumeInfo> => {
    const volume = await volumes.find(params.volumeID);
    if (volume && owns(caller, volume)) return volume;
    throw new HttpError(
      404,
      `The volume ${JSON.stringify(params.volumeID.slice(0, 64))} was not found. See 'varve volume ls'.`,
    );
  };

  const body = z.object({
    name: volumeName,
    sizeMB: z
      .int()
      .min(128)
      .max(2 ** 21)
      .nullish(),
  });
  api.post(
    "/volumes",
    { schema: { summary: "Create a volume", body, response: { 201: withTokenSchema } } },
    async ({ body: { name, sizeMB }, caller: { team } }, reply) =>
      reply
        .code(201)
        .send(withToken(reply.request, await volumes.create({ team, name, sizeMiB: sizeMB ?? undefined }))),
  );

  api.get(
    "/volumes",
    { schema: { summary: "List volumes", response: { 200: z.array(volumeSchema) } } },
    async ({ caller }) => (await volumes.list({ team: teamFilter(caller) })).map(view),
  );

  api.get(
    "/volumes/:volumeID",
    { schema: { summary: "Describe a volume, with its token", params, response: { 200: withTokenSchema } } },
    async (request) => withToken(request, await own(request)),
  );

  api.delete(
    "/volumes/:volumeID",
    { schema: { summary: "Delete a volume", params, response: done } },
    async (request, reply) => {
      await volumes.delete((await own(request)).id);
      return reply.code(204).send();
    },
  );

  api.post(
    "/volumes/:volumeID/release",
    {
      config: { access: "admin" },
      schema: { summary: "Take a volume from servers that are gone", params, response: done },
    },
    async (request, reply) => {
      await volumes.release((await own(request)).id);
      return reply.code(204).send();
    },
  );

  const mounts = "/sandboxes/:sandboxID/volumes";
  api.post(
    mounts,
    {
      schema: {
        summary: "Mount a volume or a workspace",
        params: sandboxParameter,
        body: volumeMountSchema,
        response: done,
      },
    },
    async (request, reply) => {
      await sandboxes.mount((await ownSandbox(sandboxes, request)).id, request.body);
      return reply.code(204).send();
    },
  );

  const querystring = z.object({ path: guestPath, force: flag });
  api.delete(
    mounts,
    { schema: { summary: "Unmount a volume or a workspace", params: sandboxParameter, querystring, response: done } },
    async (request, reply) => {
      await sandboxes.unmount((await ownSandbox(sandboxes, request)).id, request.query.path, request.query);
      return reply.code(204).send();
    },
  );

  addContentRoutes(api, context);
}
