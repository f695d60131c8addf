import { z } from "zod";
import type { Api } from "./api.ts";
import { errorSchema, HttpError } from "./errors.ts";

/** A 404 would tell an SDK that a secret is missing, or deleted. */
export function refuseSecrets(api: Api): void {
  const schema = { summary: "Refused: this server keeps no secrets", response: { 400: errorSchema } };
  const handler = (): never => {
    throw new HttpError(400, "secrets: this server does not support them. Pass values in a sandbox's envVars.");
  };
  const params = z.object({ secretID: z.string() });
  api.route({ method: ["GET", "POST"], url: "/secrets", schema, handler });
  api.route({ method: ["GET", "POST", "DELETE"], url: "/secrets/:secretID", schema: { ...schema, params }, handler });
}
