// A pod's spec, as far as a microVM can honour it. A field that is not named here is refused.
import { z } from "zod";
import { quantity } from "./quantity.ts";

const MOUNTS_MAX = 24;
const ENTRIES_MAX = 1024;
const KNOWN_FIELD = /^(metadata\.(name|namespace|uid|(labels|annotations)\['.+'\])|spec\.serviceAccountName)$/;

/** Takes only the values that ask for nothing. */
const refused = (why: string, ...harmless: unknown[]) =>
  z
    .unknown()
    .refine((value) => value == null || harmless.includes(value) || ["[]", "{}"].includes(JSON.stringify(value)), {
      error: why,
      params: { unsupported: true },
    })
    .optional();

const withoutEffect = <Name extends string>(...names: Name[]) =>
  Object.fromEntries(names.map((name) => [name, z.unknown().optional()])) as Record<Name, z.ZodOptional<z.ZodUnknown>>;

const list = <Item extends z.ZodType>(item: Item, max = ENTRIES_MAX) => z.array(item).max(max).default([]);
const text = z.string().regex(/^[^\0]*$/, "may not hold a NUL");
const objectName = z.string().regex(/^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$/, "is not the name of an object");
const hasNoDots = (path: string): boolean => !path.split("/").includes("..");
const absolutePath = text.max(4095).startsWith("/", "must start with /").refine(hasNoDots, 'may not have ".."');
const relativePath = text
  .max(4095)
  .regex(/^(?!\/)/, "may not start with /")
  .refine(hasNoDots, 'may not have ".."');
const id = z
  .int()
  .min(0)
  .max(2 ** 31 - 1);
const mode = z.int().min(0).max(0o777);
const optional = z.boolean().default(false);

const source = z.strictObject({ name: objectName, optional });
const keySource = source.extend({ key: z.string() });
const fieldRef = z.strictObject({
  apiVersion: z.literal("v1").optional(),
  fieldPath: z.string().refine((path) => KNOWN_FIELD.test(path), {
    error: "only metadata and spec.serviceAccountName are known before a sandbox starts",
    params: { unsupported: true },
  }),
});
const resourceFieldRef = z.strictObject({
  containerName: z.string().optional(),
  resource: z.enum(["limits.cpu", "limits.memory", "requests.cpu", "requests.memory"]),
  divisor: quantity.optional(),
});

const variable = z.strictObject({
  name: z.string().regex(/^[ -<>-~]{1,1024}$/, 'has printable ASCII, and no "="'),
  value: text.optional(),
  valueFrom: z
    .strictObject({ secretKeyRef: keySource, configMapKeyRef: keySource, fieldRef, resourceFieldRef })
    .partial()
    .refine((from) => Object.keys(from).length === 1, "give one source")
    .optional(),
});

const port = z.union([z.int().min(1).max(65_535), z.string()]);
const localHost = refused("a probe reaches only the sandbox's own ports", "", "localhost", "127.0.0.1");
const positive = (fallback: number) =>
  z
    .int()
    .min(0)
    .max(86_400)
    .default(0)
    .transform((value) => value || fallback);
const header = z.strictObject({ name: z.string().regex(/^[\w-]+$/), value: z.string().regex(/^[ -~]*$/) });

const probe = z
  .strictObject({
    exec: z.strictObject({ command: z.array(text).min(1) }).optional(),
    httpGet: z
      .strictObject({
        path: z.string().default("/"),
        port,
        host: localHost,
        scheme: z.enum(["HTTP", "HTTPS"]).default("HTTP"),
        httpHeaders: list(header),
      })
      .optional(),
    tcpSocket: z.strictObject({ port, host: localHost }).optional(),
    grpc: refused("use exec, httpGet or tcpSocket"),
    initialDelaySeconds: positive(0),
    periodSeconds: positive(10),
    timeoutSeconds: positive(1),
    successThreshold: positive(1),
    failureThreshold: positive(3),
    ...withoutEffect("terminationGracePeriodSeconds"),
  })
  .refine(
    (it) => [it.exec, it.httpGet, it.tcpSocket].filter(Boolean).length === 1,
    "give one of exec, httpGet and tcpSocket",
  );

const identity = {
  runAsUser: id.optional(),
  runAsGroup: id.optional(),
  runAsNonRoot: z.boolean().optional(),
  // These guard a kernel that pods share. A sandbox has its own.
  ...withoutEffect("seccompProfile", "seLinuxOptions", "appArmorProfile"),
};

const amounts = z
  .strictObject({ cpu: quantity, memory: quantity, "ephemeral-storage": quantity })
  .partial()
  .default({});

const container = z.strictObject({
  name: z.string(),
  image: z.string().regex(/^\S{1,1024}$/, "name an image, with no spaces"),
  imagePullPolicy: z.enum(["Always", "IfNotPresent", "Never"]).optional(),
  command: list(text),
  args: list(text),
  workingDir: absolutePath.or(z.literal("")).optional(),
  env: list(variable),
  envFrom: list(z.strictObject({ prefix: z.string(), secretRef: source, configMapRef: source }).partial(), 64),
  resources: z.strictObject({ limits: amounts, requests: amounts }).prefault({}),
  ports: list(
    z.strictObject({
      name: z.string().optional(),
      containerPort: z.int().min(1).max(65_535),
      protocol: refused("the port proxy carries only TCP", "TCP"),
      hostPort: refused("ports are reached through Varve's port proxy", 0),
    }),
  ),
  volumeMounts: list(
    z.strictObject({
      name: z.string(),
      mountPath: absolutePath,
      subPath: relativePath.optional(),
      readOnly: optional,
      mountPropagation: refused("a sandbox shares no mounts with its host", "None"),
    }),
    MOUNTS_MAX,
  ),
  startupProbe: probe.optional(),
  readinessProbe: probe.optional(),
  livenessProbe: probe.optional(),
  securityContext: z
    .strictObject({
      ...identity,
      readOnlyRootFilesystem: refused("a sandbox's disk is its own, and always writable", false),
      ...withoutEffect("allowPrivilegeEscalation", "capabilities", "privileged", "procMount"),
    })
    .default({}),
  stdin: optional,
  tty: optional,
  terminationMessagePolicy: z.enum(["File", "FallbackToLogsOnError"]).optional(),
  lifecycle: refused("put the hooks' work into the command"),
  ...withoutEffect("stdinOnce", "terminationMessagePath", "resizePolicy"),
});

const files = {
  items: z.array(z.strictObject({ key: z.string(), path: relativePath.min(1), mode: mode.optional() })).optional(),
  defaultMode: mode.default(0o644),
  optional,
};

const volume = z.strictObject({
  name: z.string(),
  emptyDir: z.strictObject(withoutEffect("medium", "sizeLimit")).optional(),
  configMap: z.strictObject({ name: objectName, ...files }).optional(),
  secret: z.strictObject({ secretName: objectName, ...files }).optional(),
  persistentVolumeClaim: refused("use volumeClaimTemplates, or a SandboxVolumeSet"),
  hostPath: refused("a sandbox sees nothing of its host"),
});

const apart = refused("a sandbox shares nothing with its host", false);
const oneContainer = "a sandbox runs one container";

const podSchema = z.strictObject({
  containers: z
    .array(container)
    .min(1)
    .refine((all) => all.length <= 1, { error: oneContainer, params: { unsupported: true } }),
  initContainers: refused(`${oneContainer}. Put their work into its image or its command`),
  volumes: list(volume),
  imagePullSecrets: list(z.strictObject({ name: objectName }), 64),
  restartPolicy: z.enum(["Always", "OnFailure", "Never"]).default("Always"),
  terminationGracePeriodSeconds: z.int().min(0).max(86_400).default(30),
  securityContext: z
    .strictObject({
      ...identity,
      fsGroup: id.optional(),
      supplementalGroups: refused("groups come from the image's /etc/group"),
      sysctls: refused("set them from the command, since the kernel is the sandbox's own"),
      ...withoutEffect("fsGroupChangePolicy", "seLinuxChangePolicy"),
    })
    .default({}),
  serviceAccountName: z.string().optional(),
  automountServiceAccountToken: refused("a sandbox gets no token of the cluster", false),
  activeDeadlineSeconds: refused("use shutdownTime"),
  hostNetwork: apart,
  hostPID: apart,
  hostIPC: apart,
  hostAliases: refused("write /etc/hosts from the command"),
  dnsPolicy: refused("Varve answers a sandbox's DNS queries", "ClusterFirst", "Default"),
  dnsConfig: refused("Varve answers a sandbox's DNS queries"),
  os: z.strictObject({ name: z.literal("linux") }).optional(),
  ...withoutEffect("runtimeClassName", "nodeSelector", "affinity", "tolerations", "topologySpreadConstraints"),
  ...withoutEffect("schedulerName", "priorityClassName", "priority", "preemptionPolicy", "overhead"),
  ...withoutEffect("serviceAccount", "enableServiceLinks", "shareProcessNamespace", "hostUsers"),
});

const claimTemplate = z.object({
  metadata: z.object({ name: z.string().regex(/^[a-z0-9-]{1,63}$/, 'has 1 to 63 of a-z, 0-9 and "-"') }),
  spec: z.strictObject({
    resources: z.object({ requests: z.object({ storage: quantity }) }),
    volumeMode: refused("a volume is a file system", "Filesystem"),
    ...withoutEffect("accessModes", "storageClassName"),
  }),
});

export const blueprintSchema = z.object({
  podTemplate: z.object({ spec: podSchema }),
  volumeClaimTemplates: list(claimTemplate, MOUNTS_MAX),
  service: refused("no Service can reach a sandbox. Use Varve's port proxy", false),
});

export type Container = z.infer<typeof container>;
export type Probe = z.infer<typeof probe>;
export type Pod = z.infer<typeof podSchema> & {
  readonly container: Container;
  readonly claims: readonly z.infer<typeof claimTemplate>[];
};
