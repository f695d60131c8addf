// E2B's volume content API. A volume's token is the only credential.
import type { VolumeEntry, VolumeFiles } from "@varve/runtime";
import type { FastifyReply, FastifyRequest } from "fastify";
import { z } from "zod";
import { type Api, addStreamingRoutes, noContent, type RouteContext, whenClientLeaves } from "../control/api.ts";
import { HttpError } from "../control/errors.ts";
import { time } from "../control/views.ts";
import { isSameSecret } from "../envd/access.ts";
import { bodyOf, discardBody, sendBody } from "../envd/http.ts";
import { flag, guestPath, volumeParameter as params } from "./requests.ts";

const CONTENT = "/volumecontent/:volumeID";
const DEPTH_MAX = 1024;
/** One more is -1, which means "as it is". */
const ID_MAX = 2 ** 32 - 2;

const statSchema = z
  .object({
    name: z.string(),
    type: z.enum(["file", "directory", "symlink", "unknown"]),
    path: z.string(),
    size: z.int(),
    mode: z.int(),
    uid: z.int(),
    gid: z.int(),
    atime: time,
    mtime: time,
    ctime: time,
    target: z.string().optional(),
  })
  .meta({ id: "VolumeEntryStat" });

function stat({ kind, accessedAt, modifiedAt, changedAt, ...rest }: VolumeEntry): z.infer<typeof statSchema> {
  const [atime, mtime, ctime] = [accessedAt, modifiedAt, changedAt].map((date) => date.toISOString());
  return { ...rest, type: kind === "other" ? "unknown" : kind, atime, mtime, ctime };
}

const upTo = (max: number) => z.int().min(0).max(max);
const inQuery = (max: number) => z.coerce.number().int().min(0).max(max).optional();
const pathQuery = z.object({ path: guestPath });
const createQuery = pathQuery.extend({
  uid: inQuery(ID_MAX),
  gid: inQuery(ID_MAX),
  mode: inQuery(0o7777),
  force: flag,
});
const permissionsSchema = z.object({
  uid: upTo(ID_MAX).optional(),
  gid: upTo(ID_MAX).optional(),
  mode: upTo(0o7777).optional(),
});

export function addContentRoutes(api: Api, { runtime: { volumes } }: RouteContext): void {
  async function requireToken(request: FastifyRequest): Promise<void> {
    const [, token] = /^Bearer +(\S+)$/i.exec(request.headers.authorization ?? "") ?? [];
    const refusal = new HttpError(
      401,
      "Send the volume's token, from GET /volumes/ID, as 'Authorization: Bearer TOKEN'.",
    );
    if (token === undefined) throw refusal;
    const volume = await volumes.find(params.parse(request.params).volumeID);
    if (!volume) throw new HttpError(404, "The volume was not found. See 'varve volume ls'.");
    if (!isSameSecret(token, volume.token)) throw refusal;
  }
  const guarded = { config: { access: "token" }, onRequest: requireToken } as const;

  function withFiles<T>(
    { method, params, query }: { method: string; params: { volumeID: string }; query: { path: string } },
    reply: FastifyReply,
    work: (files: VolumeFiles, path: string) => Promise<T>,
  ): Promise<T> {
    const writes = method !== "GET";
    return volumes.withFiles({ id: params.volumeID, path: query.path, writes, signal: whenClientLeaves(reply) }, work);
  }

  const onPath = { params, querystring: pathQuery };
  api.get(
    `${CONTENT}/path`,
    { ...guarded, schema: { ...onPath, summary: "Describe a path in a volume", response: { 200: statSchema } } },
    async (request, reply) => stat(await withFiles(request, reply, (files, path) => files.stat(path))),
  );

  api.patch(
    `${CONTENT}/path`,
    {
      ...guarded,
      schema: {
        ...onPath,
        summary: "Change a path's owner or mode",
        body: permissionsSchema,
        response: { 200: statSchema },
      },
    },
    async (request, reply) =>
      stat(await withFiles(request, reply, (files, path) => files.setPermissions(path, request.body))),
  );

  api.delete(
    `${CONTENT}/path`,
    { ...guarded, schema: { ...onPath, summary: "Remove a path and all below it", response: { 204: noContent } } },
    async (request, reply) => {
      await withFiles(request, reply, (files, path) => files.remove(path));
      return reply.code(204).send();
    },
  );

  const querystring = pathQuery.extend({ depth: z.coerce.number().int().min(1).max(DEPTH_MAX).default(1) });
  api.get(
    `${CONTENT}/dir`,
    {
      ...guarded,
      schema: { summary: "List a directory", params, querystring, response: { 200: z.array(statSchema) } },
    },
    async (request, reply) =>
      (await withFiles(request, reply, (files, path) => files.list(path, request.query.depth))).map(stat),
  );

  const creating = { params, querystring: createQuery, response: { 201: statSchema } };
  api.post(
    `${CONTENT}/dir`,
    { ...guarded, schema: { ...creating, summary: "Make a directory" } },
    async (request, reply) =>
      reply
        .code(201)
        .send(stat(await withFiles(request, reply, (files, path) => files.makeDirectory(path, request.query)))),
  );

  const bytes = z.string().meta({ format: "binary", description: "The file, as application/octet-stream" });
  api.get(
    `${CONTENT}/file`,
    { ...guarded, schema: { ...onPath, summary: "Download a file", response: { 200: bytes } } },
    (request, reply) =>
      withFiles(request, reply, async (files, path) => {
        const file = await files.read(path);
        const exchange = { request: request.raw, response: reply.raw, signal: whenClientLeaves(reply) };
        // Never a type that a browser would run: this origin is also the API's.
        const headers = { "content-type": "application/octet-stream", "x-content-type-options": "nosniff" };
        reply
          .hijack()
          .raw.writeHead(200, { ...headers, ...(file.size !== undefined && { "content-length": file.size }) });
        await sendBody(exchange, file.read()).catch(() => reply.raw.destroy());
        return reply;
      }),
  );

  addStreamingRoutes(api, (streaming) => {
    streaming.put(
      `${CONTENT}/file`,
      { ...guarded, schema: { ...creating, summary: "Upload a file" } },
      async (request, reply) => {
        using _rest = { [Symbol.dispose]: () => discardBody(request.raw) };
        const entry = await withFiles(request, reply, (files, path) =>
          files.write(path, bodyOf(request.raw), request.query),
        );
        return reply.code(201).send(stat(entry));
      },
    );
  });
}
