import { isAbsolute, normalize } from "node:path";
import { layerLocationSchema, peerQuestionSchema, peerSettingsSchema } from "@varve/oci-lazy";
import { z } from "zod";
import type { Method, Params } from "../control/protocol.ts";
import { DeviceError } from "../errors.ts";
import { BAYS, SECTOR_BYTES, TRACE_RANGES_MAX } from "../limits.ts";

const LOWERS_MAX = 255;
const COUNTED_LAYERS_MAX = 4096;
const LABEL_LENGTH_MAX = 4096;
const PATH_LENGTH_MAX = 4095;

const isPath = (text: string): boolean => isAbsolute(text) && text.length <= PATH_LENGTH_MAX && !text.includes("\0");
const NOT_A_PATH = `must be an absolute path of at most ${PATH_LENGTH_MAX} characters`;

const path = z.string().refine(isPath, NOT_A_PATH).transform(normalize);
const location = layerLocationSchema.refine((layer) => layer.type !== "file" || isPath(layer.path), NOT_A_PATH);
const lowers = z.array(location).max(LOWERS_MAX);
const size = z.int().positive().multipleOf(SECTOR_BYTES);
const ranges = z.array(z.tuple([z.int().nonnegative(), z.int().nonnegative()])).max(TRACE_RANGES_MAX);
const nothing = z.strictObject({});
const identified = z.strictObject({ id: z.string().max(256) });

const schemas: { [M in Method]: z.ZodType<Params<M>> } = {
  hello: nothing,
  exit: nothing,
  shutdown: nothing,
  list: nothing,
  statistics: nothing,
  attach: z
    .strictObject({
      // It names files.
      id: z.string().regex(/^[\w-]{1,64}$/),
      kind: z.enum(["disk", "memory", "rack", "drive"]),
      bay: z.strictObject({ rack: z.string().max(256), number: z.int().min(1).max(BAYS) }).optional(),
      lowers,
      upper: path.optional(),
      size: size.optional(),
      frontEnd: z.enum(["ublk", "fuse"]).optional(),
      label: z.string().max(LABEL_LENGTH_MAX).optional(),
      trace: z.boolean().optional(),
      patient: z.boolean().optional(),
      waitsForSpace: z.boolean().optional(),
    })
    .refine(({ kind, upper }) => kind !== "memory" || upper === undefined, "memory is read-only, so it takes no upper")
    .refine(({ kind, bay }) => (kind === "drive") === (bay !== undefined), "a drive, and nothing else, takes a bay")
    .refine(
      ({ kind, lowers, upper, size, trace }) => kind !== "rack" || !(lowers.length > 0 || upper || size || trace),
      "a rack takes no lowers, upper, size or trace",
    ),
  setPeers: peerSettingsSchema,
  answerPeer: z.strictObject({ location, question: peerQuestionSchema }),
  cachedBytes: z.strictObject({ layers: z.array(location).max(COUNTED_LAYERS_MAX) }),
  detach: identified,
  flush: identified,
  startTrace: identified,
  finishTrace: identified,
  snapshot: identified.extend({ path, operation: z.string().max(256) }),
  deferFlushes: identified.extend({ on: z.boolean() }),
  grow: identified.extend({ size }),
  replaceLowers: identified.extend({ run: lowers.min(1), merged: location }),
  preparePreload: identified.extend({ ranges }),
  warm: z.strictObject({
    lowers,
    trace: z.base64().optional(),
    ranges: ranges.optional(),
    attachment: z.string().max(256).optional(),
  }),
};

export const envelopeSchema = z.object({
  call: z.int(),
  version: z.int(),
  method: z.string().max(64),
  params: z.unknown(),
});

export function parse<T>(schema: z.ZodType<T>, value: unknown, what: string): T {
  const result = schema.safeParse(value);
  if (result.success) return result.data;
  const [{ path, message }] = result.error.issues;
  const place = path.length > 0 ? `${path.join(".")}: ` : "";
  throw new DeviceError("DEVICE_BAD_REQUEST", `Bad ${what}: ${place}${message.slice(0, 500)}.`);
}

export function isMethod(name: string): name is Method {
  return Object.hasOwn(schemas, name);
}

export function parseParams<M extends Method>(method: M, params: unknown): Params<M> {
  return parse(schemas[method], params, `'${method}' request`);
}
