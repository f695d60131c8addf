import type { Sandbox } from "../kinds.ts";
import type { Origin } from "../varve/images.ts";
import type { Container, Pod } from "./schema.ts";
import { badConfig, type Sources } from "./sources.ts";
import { CONTAINER_FIELD, unsupported } from "./spec.ts";

/** Varve's limit, which is nearly Linux's. It also ends variables that double each other. */
const VALUE_BYTES_MAX = 120_000;

type ValueSource = NonNullable<Container["env"][number]["valueFrom"]>;
export type Environment = ReadonlyMap<string, string>;

/** Kubernetes's rule: `$(NAME)` is a variable if there is one, and `$$` is a dollar sign. */
export function expand(text: string, environment: Environment): string {
  let growth = 0;
  const lastClose = text.lastIndexOf(")") + 1;
  const replace = (whole: string, name?: string): string => {
    const value = name === undefined ? "$" : (environment.get(name) ?? whole);
    growth += value.length - whole.length;
    if (growth > VALUE_BYTES_MAX) throw badConfig(`A variable or an argument expands beyond ${VALUE_BYTES_MAX} bytes.`);
    return value;
  };
  // Apart, or each "$(" that is never closed would be searched to the end.
  return (
    text.slice(0, lastClose).replace(/\$(?:\$|\(([^)]*)\))/g, replace) + text.slice(lastClose).replaceAll("$$", "$")
  );
}

function fieldOf({ metadata, spec }: Sandbox, pod: Pod, path: string): string {
  const [, group, key] = /^metadata\.(labels|annotations)\['(.+)'\]$/.exec(path) ?? [];
  if (group === "labels" || group === "annotations")
    return new Map(Object.entries(spec.podTemplate.metadata?.[group] ?? {})).get(key) ?? "";
  if (path === "spec.serviceAccountName") return pod.serviceAccountName ?? "default";
  return path === "metadata.uid" ? metadata.uid : path === "metadata.name" ? metadata.name : metadata.namespace;
}

function resourceOf(
  { resources }: Container,
  { resource, divisor }: NonNullable<ValueSource["resourceFieldRef"]>,
): string {
  const [side, name] = resource.split(".") as ["limits" | "requests", "cpu" | "memory"];
  const amount = resources[side][name] ?? resources.limits[name] ?? (side === "requests" ? 0 : undefined);
  if (amount === undefined) throw unsupported(`${CONTAINER_FIELD}.env`, `${resource} is read, so it must be set`);
  return `${Math.ceil(Math.round(1000 * amount) / Math.max(1, Math.round(1000 * (divisor || 1))))}`;
}

/** In Kubernetes's order: `envFrom`, and then `env`, where each may use those before it. */
export async function environmentOf(sandbox: Sandbox, pod: Pod, sources: Sources): Promise<Environment> {
  const environment = new Map<string, string>();
  const set = (name: string, value: string): void => {
    if (value.includes("\0") || Buffer.byteLength(value) > VALUE_BYTES_MAX)
      throw badConfig(`The variable ${name} has a NUL, or over ${VALUE_BYTES_MAX} bytes. Mount it as a file.`);
    environment.set(name, value);
  };
  const read = async (from: ValueSource): Promise<Buffer | string | undefined> => {
    if (from.secretKeyRef) return sources.value("Secret", from.secretKeyRef);
    if (from.configMapKeyRef) return sources.value("ConfigMap", from.configMapKeyRef);
    if (from.fieldRef) return fieldOf(sandbox, pod, from.fieldRef.fieldPath);
    return from.resourceFieldRef && resourceOf(pod.container, from.resourceFieldRef);
  };
  for (const { prefix = "", secretRef, configMapRef } of pod.container.envFrom) {
    const entries = secretRef
      ? await sources.entries("Secret", secretRef)
      : configMapRef && (await sources.entries("ConfigMap", configMapRef));
    for (const [key, value] of entries ?? []) set(prefix + key, `${value}`);
  }
  for (const { name, value = "", valueFrom } of pod.container.env) {
    const found = valueFrom ? await read(valueFrom) : expand(value, environment);
    if (found !== undefined) set(name, `${found}`);
  }
  return environment;
}

/** Empty if neither the container nor its image names a program. */
export function commandOf({ command, args }: Container, image: Origin["config"], environment: Environment): string[] {
  const given = [...command, ...args].map((word) => expand(word, environment));
  if (command.length > 0) return given;
  return [...image.entrypoint, ...(args.length > 0 ? given : image.cmd)];
}
