// The archives of COPY steps. An SDK sends one with no key, so its address carries a signature.
import { createHmac, timingSafeEqual } from "node:crypto";
import type { Runtime } from "@varve/runtime";
import { z } from "zod";
import { type Api, addStreamingRoutes, noContent } from "../control/api.ts";
import { HttpError } from "../control/errors.ts";
import { reference } from "../control/requests.ts";
import { changeableTemplate } from "./lookup.ts";
import { archiveKey } from "./plans.ts";

const LINK_MS = 3600_000;

export function addUploadRoutes(api: Api, runtime: Runtime): void {
  const sign = (...fields: unknown[]): string =>
    createHmac("sha256", runtime.builds.uploadSecret).update(JSON.stringify(fields)).digest("hex");

  api.get(
    "/templates/:templateID/files/:hash",
    {
      schema: {
        summary: "Ask whether a COPY step's archive is here, and where to send it",
        params: z.object({ templateID: reference, hash: archiveKey }),
        response: { 201: z.object({ present: z.boolean(), url: z.string() }) },
      },
    },
    async (request, reply) => {
      const { caller, params, headers } = request;
      const { team = caller.team } = await changeableTemplate(runtime, caller, params.templateID);
      const expires = String(Date.now() + LINK_MS);
      const query = new URLSearchParams({ team, expires, signature: sign(team, params.hash, expires) });
      // Only the caller itself gets this address, so its word for the scheme is good enough.
      const scheme = headers["x-forwarded-proto"] === "https" ? "https" : request.protocol;
      const url = `${scheme}://${request.host}/varve/uploads/${params.hash}?${query}`;
      return reply.code(201).send({ present: await runtime.builds.hasArchive(team, params.hash), url });
    },
  );

  const field = z.string().default("");
  addStreamingRoutes(api, (api) =>
    api.put(
      "/varve/uploads/:hash",
      {
        config: { access: "token" },
        schema: {
          summary: "Send a COPY step's tar archive, to the address that was given for it",
          params: z.object({ hash: z.string() }),
          querystring: z.object({ team: field, expires: field, signature: field }),
          response: { 204: noContent },
        },
      },
      async ({ params: { hash }, query: { team, expires, signature }, headers, raw }, reply) => {
        const [given, right] = [signature, sign(team, hash, expires)].map((text) => Buffer.from(text));
        if (given.length !== right.length || !timingSafeEqual(given, right) || Date.now() > Number(expires)) {
          throw new HttpError(401, "This address is wrong or has expired. Start the build again.");
        }
        const bytes = raw.iterator({ destroyOnReturn: false });
        await runtime.builds.putArchive(team, hash, bytes, Number(headers["content-length"] ?? 0));
        return reply.code(204).send();
      },
    ),
  );
}
