import swagger from "@fastify/swagger";
import type { FastifySchema } from "fastify";
import { jsonSchemaTransform, jsonSchemaTransformObject } from "fastify-type-provider-zod";
import { z } from "zod";
import type { Access, Api } from "./api.ts";
import { errorSchema } from "./errors.ts";

const SECURITY: Record<Access, Record<string, string[]>[]> = {
  team: [{ TeamKey: [] }],
  admin: [{ AdminKey: [] }],
  token: [{ Token: [] }],
  open: [],
};

/** Checks the requests of all later routes against their schemas, and serves the document that describes them. */
export async function useSchemas(api: Api): Promise<void> {
  api.setValidatorCompiler<z.ZodType>(({ schema }) => (data) => {
    // No body is an empty one.
    const { error, data: value } = schema.safeParse(data ?? {});
    return error ? { error } : { value };
  });
  // The compiler has checked replies. A failure here would come after the work was done.
  api.setSerializerCompiler(() => (data) => JSON.stringify(data));

  await api.register(swagger, {
    exposeHeadRoutes: true,
    openapi: {
      openapi: "3.1.0",
      info: { title: "Varve", version: "1" },
      components: {
        securitySchemes: {
          TeamKey: { type: "apiKey", in: "header", name: "X-API-Key", description: "A team's key, or an admin key" },
          AdminKey: { type: "apiKey", in: "header", name: "X-API-Key", description: "An admin key" },
          Token: { type: "http", scheme: "bearer", description: "The object's own token, or a signature in the URL" },
        },
      },
    },
    transform: (entry) => {
      const schema: FastifySchema = {
        ...entry.schema,
        // The tests of keys and of bad input find the routes here.
        hide: false,
        security: SECURITY[entry.route.config?.access ?? "team"],
        response: { ...(entry.schema?.response ?? {}), default: errorSchema },
      };
      return jsonSchemaTransform({ ...entry, schema });
    },
    transformObject: jsonSchemaTransformObject,
  });

  api.get(
    "/openapi.json",
    { config: { access: "open" }, schema: { summary: "This document", response: { 200: z.unknown() } } },
    async () => api.swagger(),
  );
}
