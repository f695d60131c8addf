import { transientStatus } from "@varve/overlaybd/internal";
import { z } from "zod";
import { ImageError, quoted } from "../errors.ts";
import { collect } from "../oci/content.ts";
import type { Response } from "./transport.ts";

const ERROR_BODY_SIZE_MAX = 64 * 1024;
const errorBodySchema = z.object({ errors: z.array(z.object({ message: z.string() })).min(1) });

export function isSuccess({ statusCode }: Response): boolean {
  return statusCode >= 200 && statusCode < 300;
}

/** The registry's own words for a failure, if it gave any, to follow the status. */
export async function explanation(response: Response): Promise<string> {
  try {
    const body = await collect(response.body, ERROR_BODY_SIZE_MAX, "The answer");
    return ` ${quoted(errorBodySchema.parse(JSON.parse(body.toString())).errors[0].message)}`;
  } catch {
    return "";
  }
}

/** The error for a response that is no success. `what` names the thing that was asked for. */
export async function failureOf(response: Response, what: string): Promise<Error> {
  const detail = await explanation(response);
  const status = `HTTP ${response.statusCode}${detail}`;
  if (response.statusCode === 404) return new ImageError("IMAGE_NOT_FOUND", `${what} was not found (${status}).`);
  return (
    transientStatus(response, detail) ?? new ImageError("IMAGE_REGISTRY", `${what}: the registry answered ${status}.`)
  );
}
