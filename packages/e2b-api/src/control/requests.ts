// What the control plane accepts. Python's SDK sends null for what it leaves out.
import type { CreateRequest } from "@varve/runtime";
import { z } from "zod";
import { HttpError } from "./errors.ts";

const TIMEOUT_SECONDS_MAX = 2 ** 31 - 1;
const PAIRS_MAX = 1024;
const PAGE_MAX = 100;

export const seconds = z.int().min(0).max(TIMEOUT_SECONDS_MAX);
export const reference = z.string().min(1).max(256);
export const idParameter = z.object({ id: z.string() });

function pairs(key: z.ZodString, value: z.ZodString): z.ZodType<Record<string, string>> {
  return z
    .record(key, value)
    .refine((map) => Object.keys(map).length <= PAIRS_MAX, `may have at most ${PAIRS_MAX} entries`);
}

/** Linux refuses to start a program with a variable longer than 128 KiB. */
const environment = pairs(
  z
    .string()
    .max(1024)
    .regex(/^[^=\0]+$/),
  z
    .string()
    .regex(/^[^\0]*$/, "may not hold a NUL")
    .refine((text) => Buffer.byteLength(text) <= 120_000, "may have at most 120,000 bytes"),
);

const isEmpty = (value: unknown): boolean =>
  value == null || (typeof value === "object" && Object.keys(value).length === 0);
const unsupported = z.unknown().refine(isEmpty, "this server does not support it yet. Leave it out.").optional();

const createSchema = z.object({
  templateID: reference,
  timeout: seconds.nullish(),
  metadata: pairs(z.string().max(1024), z.string().max(65_536)).nullish(),
  envVars: environment.nullish(),
  secure: z.boolean().nullish(),
  autoPause: z.boolean().nullish(),
  autoPauseMemory: z.boolean().nullish(),
  autoResume: z.object({ enabled: z.boolean() }).nullish(),
  // Guests have no network, so whatever a request would deny is denied.
  allow_internet_access: z.boolean().nullish(),
  network: z
    .object({
      allowPublicTraffic: z.boolean().nullish(),
      denyOut: z.array(z.string()).nullish(),
      allowOut: unsupported,
      dnsServers: unsupported,
      rules: unsupported,
      egressProxy: unsupported,
      maskRequestHost: unsupported,
      httpsPorts: unsupported,
    })
    .nullish(),
  volumeMounts: unsupported,
  mcp: z.null("this server does not support it yet. Leave it out.").optional(),
  iam: unsupported,
});

export function parseCreate(body: unknown, defaults: { timeout: number; alwaysSecure: boolean }): CreateRequest {
  const request = createSchema.parse(body);
  const diskOnly = request.autoPauseMemory === false;
  const wakeOnTraffic = request.autoResume?.enabled ?? false;
  if (diskOnly && (!request.autoPause || wakeOnTraffic)) {
    throw new HttpError(400, "autoPauseMemory: false needs autoPause, and cannot go with autoResume.");
  }
  return {
    template: request.templateID,
    timeoutMs: 1000 * (request.timeout ?? defaults.timeout),
    metadata: request.metadata ?? {},
    env: request.envVars ?? {},
    secure: defaults.alwaysSecure || request.secure === true,
    privateTraffic: request.network?.allowPublicTraffic === false,
    onTimeout: request.autoPause ? (diskOnly ? "pause-disk" : "pause") : "kill",
    wakeOnTraffic,
  };
}

/** A token is the time and the ID of the last item of the page before. */
export const pageFields = {
  limit: z.coerce.number().int().min(1).max(PAGE_MAX).default(PAGE_MAX),
  nextToken: z
    .string()
    .regex(/^(\d{1,15}-[a-z0-9]{1,64})?$/, "is not a token that this server gave")
    .transform((token) => (token ? { time: Number(token.split("-")[0]), id: token.split("-")[1] } : undefined))
    .optional(),
};

export const pageToken = (time: number, id: string): string => `${time}-${id}`;

function decodeTwice(text: string): string {
  try {
    const once = decodeURIComponent(text.replaceAll("+", " "));
    // A filter that someone wrote by hand is encoded only once.
    return /%(?![0-9a-f]{2})/i.test(once) ? once : decodeURIComponent(once);
  } catch {
    throw new HttpError(400, "metadata: give KEY=VALUE pairs, percent-encoded and joined by &.");
  }
}

/** SDKs encode each key and value twice, and then the whole filter once more. */
export const metadataFilter = z.string().transform((filter) => {
  const entries = filter
    .split("&")
    .filter(Boolean)
    .map((pair) => pair.split("="));
  if (entries.length > 64 || entries.some((entry) => entry.length !== 2)) {
    throw new HttpError(400, "metadata: give up to 64 KEY=VALUE pairs, percent-encoded and joined by &.");
  }
  return Object.fromEntries(entries.map(([key, value]) => [decodeTwice(key), decodeTwice(value)]));
});
