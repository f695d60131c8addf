// What a build's steps look like on the wire: E2B's, and those that `varve build` makes of a Dockerfile.
import type { BuildPlan, BuildStep } from "@varve/runtime";
import { z } from "zod";
import { HttpError } from "../control/errors.ts";
import { reference } from "../control/requests.ts";

/** Linux refuses to start a program with a longer argument or variable. */
const ARGUMENT_BYTES_MAX = 120_000;

const text = z
  .string()
  .regex(/^[^\0]*$/, "may not hold a NUL")
  .refine((it) => Buffer.byteLength(it) <= ARGUMENT_BYTES_MAX, "may have 120,000 bytes. Put long text in a file");
const path = text.min(1).max(4095);
export const secret = z.string().max(65_536);

export const archiveKey = z.string().regex(/^[\w-]{1,128}$/, "has 1 to 128 letters, digits, dashes and underscores");
export const imageName = z.string().min(1).max(4096);

const loginSchema = z.discriminatedUnion("type", [
  z.object({ type: z.literal("registry"), username: secret, password: secret }),
  z.object({ type: z.literal("gcp"), serviceAccountJson: secret }),
  z.object({ type: z.literal("aws"), awsAccessKeyId: secret, awsSecretAccessKey: secret, awsRegion: z.string() }),
]);

const sdkStepSchema = z.object({
  type: z.string().max(32),
  args: z.array(text).nullish(),
  filesHash: archiveKey.or(z.literal("")).nullish(),
  force: z.boolean().nullish(),
});

export const sdkPlanSchema = z.object({
  fromImage: imageName.or(z.literal("")).nullish(),
  fromTemplate: reference.or(z.literal("")).nullish(),
  fromImageRegistry: loginSchema.nullish(),
  steps: z.array(sdkStepSchema).nullish(),
  startCmd: text.nullish(),
  readyCmd: text.nullish(),
  force: z.boolean().nullish(),
});

/** An SDK has matched the pattern already, and archived what it found under the part before the first wildcard. */
function fixedPart(pattern: string): string {
  const parts = pattern.replaceAll("\\", "/").split("/");
  const wild = parts.findIndex((part) => /[*?[{]|[+@!]\(/.test(part));
  return (wild < 0 ? parts : parts.slice(0, wild)).join("/");
}

function stepOf({ type, args, filesHash, force }: z.infer<typeof sdkStepSchema>, index: number): BuildStep {
  const [first = "", second, third, fourth] = args ?? [];
  const refuse = (mend: string): HttpError => new HttpError(400, `steps.${index}: ${mend}.`);
  const kind = type.toUpperCase();
  const common = { label: `${kind} ${first}`, force: force ?? false };
  if (kind === "ENV" || kind === "ARG") {
    if ((args?.length ?? 0) % 2 !== 0) throw refuse("ENV takes pairs of a name and a value");
    const values = (args ?? []).flatMap((name, at, all) => (at % 2 ? [] : [[name, all[at + 1]] as const]));
    // The values may be secrets.
    return { ...common, label: `ENV ${values.map(([name]) => name).join(" ")}`, type: "env", values };
  }
  if (!["RUN", "COPY", "WORKDIR", "USER"].includes(kind))
    throw refuse("the types are RUN, COPY, ENV, WORKDIR and USER");
  if (first === "") throw refuse(`${kind} needs an argument`);
  if (kind === "RUN") return { ...common, type: "run", command: first, user: second || undefined };
  if (kind === "WORKDIR") return { ...common, type: "workdir", path: first };
  if (kind === "USER") return { ...common, type: "user", name: first };
  if (!second || !filesHash) throw refuse("COPY needs a source, a destination and filesHash");
  if (fourth && !/^0?[0-7]{1,4}$/.test(fourth)) throw refuse("a mode is octal, as in 0755");
  return {
    ...common,
    label: `COPY ${first} ${second}`,
    type: "copy",
    from: { archive: filesHash },
    sources: [fixedPart(first)],
    destination: second,
    owner: third || undefined,
    mode: fourth ? Number.parseInt(fourth, 8) : undefined,
  };
}

export function planOf(body: z.infer<typeof sdkPlanSchema>): BuildPlan {
  const { fromImage, fromTemplate, fromImageRegistry, steps, startCmd, readyCmd, force } = body;
  if (fromImage && fromTemplate) throw new HttpError(400, "Give fromImage or fromTemplate, and not both.");
  const from = fromTemplate
    ? { template: fromTemplate }
    : { image: fromImage || "e2bdev/base", login: fromImageRegistry ?? undefined };
  return {
    dialect: "e2b",
    stages: [{ from, steps: (steps ?? []).map(stepOf) }],
    startCommand: startCmd || undefined,
    readyCommand: readyCmd || undefined,
    force: force ?? false,
  };
}

const command = z.union([text, z.array(text).min(1)]);
const stage = z.object({ stage: z.int().min(0) });
const label = { label: z.string() };

const stepSchema = z.discriminatedUnion("type", [
  z.object({
    ...label,
    type: z.literal("run"),
    command,
    arguments: z.record(text.regex(/^[^=]+$/), text).optional(),
    script: z.string().optional(),
  }),
  z.object({
    ...label,
    type: z.literal("copy"),
    from: z.union([z.object({ archive: archiveKey }), stage]),
    sources: z.array(path).min(1).max(10_000),
    destination: path,
    owner: text.optional(),
    mode: z.int().min(0).max(0o7777).optional(),
    keepOwners: z.boolean().optional(),
  }),
  z.object({ ...label, type: z.literal("env"), values: z.array(z.tuple([text, text])) }),
  z.object({ ...label, type: z.literal("workdir"), path }),
  z.object({ ...label, type: z.literal("user"), name: text.min(1) }),
]);

const originSchema = z.union([
  z.object({ image: imageName, login: loginSchema.optional() }),
  z.object({ template: reference }),
  stage,
  z.object({ scratch: z.literal(true) }),
]);

export const stagedPlanSchema = z.object({
  stages: z.array(z.object({ from: originSchema, steps: z.array(stepSchema) })),
  startCommand: command.optional(),
  readyCommand: command.optional(),
  force: z.boolean().optional(),
});

export const inspectionSchema = z.object({ from: imageName, login: loginSchema.optional() });
