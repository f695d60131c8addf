// What a new sandbox may be asked to be, in E2B's, AgentENV's and Varve's terms.
import { bandwidthSchema, type CreateRequest, type NetworkPolicy, networkPolicySchema } from "@varve/runtime";
import { z } from "zod";
import { ENVD_PORT } from "../envd/wire.ts";
import type { Caller } from "../keys/caller.ts";
import { volumeMountSchema } from "../volumes/requests.ts";
import { HttpError } from "./errors.ts";
import {
  extensionParams,
  imageSource,
  NOT_SUPPORTED,
  reference,
  retentionSeconds,
  seconds,
  shapeFields,
  unsupported,
} from "./requests.ts";

const PAIRS_MAX = 1024;
const MOUNTS_MAX = 24;
const HTTPS_PORTS_MAX = 128;

function pairs(key: z.ZodString, value: z.ZodString) {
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

const guestPath = z
  .string()
  .max(4095)
  .regex(/^[^\0]*$/, "may not hold a NUL");

const hostMask = z
  .string()
  .max(255)
  .regex(
    /^(([\w.-]|\$\{PORT\})+|\[[\da-fA-F:.]+\])(:(\d{1,5}|\$\{PORT\}))?$|^$/,
    "give a host, with a port if you like",
  );

const httpsPort = z
  .int()
  .min(1)
  .max(65_535)
  .refine((port) => port !== ENVD_PORT, "is envd's port, which speaks plain HTTP");

/** The runtime's schema checks their entries. */
const egressFields = {
  allowOut: z.array(z.string()).nullish(),
  denyOut: z.array(z.string()).nullish(),
  dnsServers: z.array(z.string()).nullish(),
  rules: unsupported,
  egressProxy: unsupported,
};

export const networkUpdateSchema = z.object({ ...egressFields, allow_internet_access: z.boolean().nullish() });

/** `path` is where the request has the fields, for a refusal to name. */
export function policyOf(fields: z.infer<typeof networkUpdateSchema>, ...path: string[]): NetworkPolicy {
  const { data, error } = networkPolicySchema.safeParse({
    allowInternetAccess: fields.allow_internet_access ?? undefined,
    allowOut: fields.allowOut ?? undefined,
    denyOut: fields.denyOut ?? undefined,
    dnsServers: fields.dnsServers ?? undefined,
  });
  if (!error) return data;
  const [issue] = error.issues;
  throw new HttpError(400, `${[...path, ...issue.path].join(".")}: ${issue.message}`);
}

/** Strict, so that a misspelt limit is not taken for none. */
export const limitsSchema = z.strictObject({
  ...bandwidthSchema.shape,
  diskBytesPerSecond: z
    .int()
    .min(65_536)
    .max(2 ** 40)
    .optional(),
  diskOperationsPerSecond: z
    .int()
    .min(10)
    .max(2 ** 30)
    .optional(),
});

export const onNodeLoss = z.enum(["lose", "restore"]);
/** For SDKs, which send no field that they do not know. */
const ON_NODE_LOSS_KEY = "varve.onNodeLoss";
const optionsInMetadata = z.object({ metadata: z.object({ [ON_NODE_LOSS_KEY]: onNodeLoss.optional() }).nullish() });

const commonSchema = z.object({
  timeout: seconds.nullish(),
  metadata: pairs(z.string().max(1024), z.string().max(65_536)).nullish(),
  envVars: environment.nullish(),
  secure: z.boolean().nullish(),
  autoPause: z.boolean().nullish(),
  autoPauseMemory: z.boolean().nullish(),
  onNodeLoss: onNodeLoss.nullish(),
  pausedRetentionSeconds: retentionSeconds.optional(),
  autoResume: z.object({ enabled: z.boolean() }).nullish(),
  // E2B spells it the first way, and AgentENV's cold start the second. To ignore either would open the network.
  allow_internet_access: z.boolean().nullish(),
  allowInternetAccess: z.boolean().nullish(),
  network: z
    .object({
      ...egressFields,
      allowPublicTraffic: z.boolean().nullish(),
      maskRequestHost: hostMask.nullish(),
      httpsPorts: z.array(httpsPort).max(HTTPS_PORTS_MAX).nullish(),
    })
    .nullish(),
  volumeMounts: z.array(volumeMountSchema).max(MOUNTS_MAX).nullish(),
  limits: limitsSchema.nullish(),
  customExtensionParams: extensionParams.nullish(),
  // An empty object asks for the gateway too.
  mcp: z.null(NOT_SUPPORTED).optional(),
  iam: z.object({ tokens: unsupported }).catchall(unsupported).nullish(),
});

export const createSchema = commonSchema.extend({ templateID: reference });

const driveSchema = z.object({
  driveID: z.string().regex(/^\w[\w.-]{0,63}$/, 'has 1 to 64 letters, digits, "_", "-" and "."'),
  source: z.object({ image: imageSource }),
  readOnly: z.boolean().nullish(),
  mountPath: guestPath.nullish(),
  subPath: guestPath.nullish(),
  diskSizeMB: shapeFields.diskSizeMB,
});

export const coldCreateSchema = commonSchema.extend({
  image: imageSource,
  ...shapeFields,
  attachedDrives: z
    .array(driveSchema)
    .max(MOUNTS_MAX)
    .refine((drives) => new Set(drives.map(({ driveID }) => driveID)).size === drives.length, "has a driveID twice")
    .nullish(),
  extraBootArgs: z
    .string()
    .max(1024)
    .regex(/^[\w./+=\s-]*$/, 'may hold only letters, digits, spaces and "_-./+="')
    .nullish(),
});

export interface CreateDefaults {
  readonly timeout: number;
  readonly autoPause: boolean;
  readonly alwaysSecure: boolean;
}

export function settingsOf(
  body: z.infer<typeof commonSchema>,
  caller: Caller,
  defaults: CreateDefaults,
): Omit<CreateRequest, "template"> {
  const autoPause = body.autoPause ?? defaults.autoPause;
  const diskOnly = body.autoPauseMemory === false;
  const wakeOnTraffic = body.autoResume?.enabled ?? false;
  if (diskOnly && (!autoPause || wakeOnTraffic)) {
    throw new HttpError(400, "autoPauseMemory: false needs autoPause, and cannot go with autoResume.");
  }
  const { diskBytesPerSecond, diskOperationsPerSecond, ...bandwidth } = body.limits ?? {};
  return {
    team: caller.team,
    timeoutMs: 1000 * (body.timeout ?? defaults.timeout),
    metadata: body.metadata ?? {},
    env: body.envVars ?? {},
    volumeMounts: body.volumeMounts ?? undefined,
    // Without a token, whoever learns the ID is root in the sandbox. A team must ask for that.
    secure: defaults.alwaysSecure || (body.secure ?? !caller.admin),
    privateTraffic: body.network?.allowPublicTraffic === false,
    onTimeout: autoPause ? (diskOnly ? "pause-disk" : "pause") : "kill",
    onNodeLoss: body.onNodeLoss ?? optionsInMetadata.parse(body).metadata?.[ON_NODE_LOSS_KEY],
    wakeOnTraffic,
    retentionMs: body.pausedRetentionSeconds ? 1000 * body.pausedRetentionSeconds : undefined,
    network: policyOf(
      { ...body.network, allow_internet_access: body.allow_internet_access ?? body.allowInternetAccess },
      "network",
    ),
    maskRequestHost: body.network?.maskRequestHost || undefined,
    httpsPorts: body.network?.httpsPorts ?? undefined,
    bandwidth,
    diskLimits: { bytesPerSecond: diskBytesPerSecond, operationsPerSecond: diskOperationsPerSecond },
    extensionParams: body.customExtensionParams ?? undefined,
  };
}
