import type { CreateRequest, SandboxInfo } from "@varve/runtime";
import type { FastifyReply, FastifyRequest } from "fastify";
import { startingPoint } from "../keys/names.ts";
import { type Api, domainFor, type RouteContext, whenClientLeaves } from "./api.ts";
import { coldCreateSchema, createSchema, settingsOf } from "./create-requests.ts";
import { errorBody } from "./errors.ts";
import { Idempotency, idempotencyHeaders, requestOf } from "./idempotency.ts";
import { shapeOf } from "./requests.ts";
import { TIMEOUT } from "./sandbox-routes.ts";
import { type Connection, connection, connectionSchema } from "./views.ts";

type Create = (options: Pick<CreateRequest, "request" | "signal">) => Promise<SandboxInfo>;

export function addCreateRoutes(api: Api, context: RouteContext): void {
  const { runtime, domain, cluster } = context;
  const { sandboxes, snapshots } = runtime;
  const idempotency = new Idempotency(sandboxes, (sandbox) => connection(sandbox, domain), cluster?.requests);
  const common = { headers: idempotencyHeaders, response: { 201: connectionSchema } };

  /** Without an idempotency key, nobody would know of a sandbox whose client has left. */
  async function whileClientWaits(reply: FastifyReply, create: Create): Promise<SandboxInfo> {
    const signal = whenClientLeaves(reply);
    const sandbox = await create({ signal });
    if (signal.aborted) await sandboxes.kill(sandbox.id);
    return sandbox;
  }

  async function answer(
    { headers, body, caller, routeOptions, log }: FastifyRequest,
    reply: FastifyReply,
    create: Create,
  ): Promise<Connection> {
    const key = headers["idempotency-key"];
    const request = typeof key === "string" ? requestOf(key, routeOptions.url, body) : undefined;
    const made = request
      ? await idempotency.once(
          caller.team,
          request,
          () => create({ request }),
          (error) => errorBody(error, log),
        )
      : connection(await whileClientWaits(reply, create), domain);
    reply.code(201).header("x-agentenv-sandbox-id", made.sandboxID);
    return { ...made, domain: domainFor(context, { headers }) };
  }

  for (const [path, timeout, alwaysSecure] of [
    ["/sandboxes", TIMEOUT.older, false],
    ["/v2/sandboxes", TIMEOUT.v2, true],
  ] as const) {
    const schema = { summary: "Start a sandbox from a template or a snapshot", body: createSchema, ...common };
    api.post(path, { schema }, async (request, reply) => {
      const { body, caller } = request;
      const settings = settingsOf(body, caller, { timeout, alwaysSecure, autoPause: false });
      return answer(request, reply, async (options) =>
        sandboxes.create({
          ...settings,
          ...options,
          template: await startingPoint(snapshots, caller, body.templateID),
        }),
      );
    });
  }

  const schema = { summary: "Boot a sandbox from an image", body: coldCreateSchema, ...common };
  api.post("/sandboxes-cold", { schema }, async (request, reply) => {
    const { body, caller } = request;
    const cold = {
      ...settingsOf(body, caller, { timeout: TIMEOUT.older, alwaysSecure: false, autoPause: true }),
      ...shapeOf(body),
      image: body.image,
      anonymous: !caller.admin,
      bootArguments: body.extraBootArgs?.split(/\s+/).filter(Boolean),
      drives: body.attachedDrives?.map((drive) => ({
        name: drive.driveID,
        image: drive.source.image,
        readOnly: drive.readOnly ?? true,
        path: drive.mountPath || `/mnt/${drive.driveID}`,
        subPath: drive.subPath || undefined,
        diskMiB: drive.diskSizeMB || undefined,
      })),
    };
    return answer(request, reply, (options) => sandboxes.createCold({ ...cold, ...options }));
  });
}
