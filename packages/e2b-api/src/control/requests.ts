// Fields that several routes accept. Python's SDK sends null for what it leaves out.
import { z } from "zod";

const TIMEOUT_SECONDS_MAX = 2 ** 31 - 1;
const PAGE_MAX = 100;
const FILTER_PAIRS_MAX = 64;
const PARAMS_BYTES_MAX = 65_536;
const PARAMS_DEPTH_MAX = 32;

export const seconds = z.int().min(0).max(TIMEOUT_SECONDS_MAX);
/** E2B's range: an hour to a hundred years. Null is for ever. */
export const retentionSeconds = z.int().min(3600).max(3_153_600_000).nullable();
export const reference = z.string().min(1).max(256);
export const sandboxParameter = z.object({ sandboxID: z.string() });
/** In a query. */
export const wholeNumber = z.coerce.number().int().min(0);

export const imageSource = z
  .string()
  .max(4096)
  .regex(/^[^\p{Cc}]+$/u, "name an image, with no control characters");

export const shapeFields = {
  cpuCount: z.int().min(1).max(1024).nullish(),
  memoryMB: z
    .int()
    .min(128, "a sandbox has from 128 MiB of memory")
    .max(2 ** 24)
    .nullish(),
  diskSizeMB: z
    .int()
    .min(0)
    .max(2 ** 21)
    .nullish(),
};

/** A disk size of 0 asks for the default. */
export function shapeOf({ cpuCount, memoryMB, diskSizeMB }: z.infer<z.ZodObject<typeof shapeFields>>) {
  return { cpuCount: cpuCount ?? undefined, memoryMiB: memoryMB ?? undefined, diskMiB: diskSizeMB || undefined };
}

const isShallow = (value: unknown, levels: number): boolean =>
  typeof value !== "object" ||
  value === null ||
  (levels > 0 && Object.values(value).every((inner) => isShallow(inner, levels - 1)));

export const extensionParams = z
  .record(z.string(), z.unknown())
  .refine(
    (params) => isShallow(params, PARAMS_DEPTH_MAX) && Buffer.byteLength(JSON.stringify(params)) <= PARAMS_BYTES_MAX,
    `may have at most ${PARAMS_BYTES_MAX} bytes, nested ${PARAMS_DEPTH_MAX} deep`,
  );

export const NOT_SUPPORTED = "this server does not support it. Leave it out.";

/** SDKs send an empty value for what their user left out. */
export const unsupported = z
  .unknown()
  .refine((value) => value == null || (typeof value === "object" && Object.keys(value).length === 0), NOT_SUPPORTED)
  .optional()
  .describe("Refused unless empty");

/** Takes `a,b` and a repeated parameter alike. */
export function commaList<Item extends z.ZodType<unknown, string>>(item: Item, max: number) {
  return z
    .union([z.string(), z.array(z.string())])
    .transform((value) => String(value).split(",").filter(Boolean))
    .pipe(z.array(item).max(max) as z.ZodType<z.output<Item>[], string[]>);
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
  const once = decodeURIComponent(text.replaceAll("+", " "));
  try {
    return decodeURIComponent(once);
  } catch {
    // A filter that someone wrote by hand is encoded only once.
    return once;
  }
}

/** SDKs encode each key and value twice, and then the whole filter once more. */
export const metadataFilter = z.string().transform((filter, context): Record<string, string> => {
  const pairs = filter
    .split("&")
    .filter(Boolean)
    .map((pair) => pair.split("="));
  try {
    if (pairs.length <= FILTER_PAIRS_MAX && pairs.every((pair) => pair.length === 2)) {
      return Object.fromEntries(pairs.map((pair) => pair.map(decodeTwice)));
    }
  } catch (error) {
    if (!(error instanceof URIError)) throw error;
  }
  context.addIssue(`give up to ${FILTER_PAIRS_MAX} KEY=VALUE pairs, percent-encoded and joined by &.`);
  return z.NEVER;
});
