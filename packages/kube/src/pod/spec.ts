// Reads a pod's spec, and says what is wrong with it.
import { z } from "zod";
import { Problem } from "../control/conditions.ts";
import type { Blueprint } from "../kinds.ts";
import { blueprintSchema, type Container, type Pod } from "./schema.ts";

export const CONTAINER_FIELD = "spec.podTemplate.spec.containers[0]";

export const unsupported = (field: string, why: string): Problem =>
  new Problem("UnsupportedField", `${field}: ${why}.`, { retry: false });

export const invalid = (field: string, why: string): Problem =>
  new Problem("InvalidSpec", `${field}: ${why}.`, { retry: false });

/** Names every field that cannot be honoured, so that one edit mends them all. */
function refusalOf({ issues }: z.ZodError): Problem {
  const field = (...path: PropertyKey[]): string => z.core.toDotPath(["spec", ...path]);
  const lacking = issues.flatMap((issue) => {
    if (issue.code === "unrecognized_keys")
      return issue.keys.map((key) => `${field(...issue.path, key)}: a microVM cannot honour it, so leave it out.`);
    return issue.code === "custom" && issue.params?.unsupported ? [`${field(...issue.path)}: ${issue.message}.`] : [];
  });
  if (lacking.length > 0) return new Problem("UnsupportedField", lacking.join(" "), { retry: false });
  return invalid(field(...issues[0].path), issues[0].message);
}

export const portOf = ({ ports }: Container, port: number | string): number | undefined =>
  typeof port === "number" ? port : ports.find(({ name }) => name === port)?.containerPort;

function checkReferences({ container, volumes, claims }: Pod): void {
  const persistent = new Set(claims.map(({ metadata }) => metadata.name));
  const mounted = new Set<string>();
  for (const [index, { name }] of container.volumeMounts.entries()) {
    if (persistent.has(name)) continue;
    const field = `${CONTAINER_FIELD}.volumeMounts[${index}].name`;
    const found = volumes.find((one) => one.name === name);
    if (!found) throw invalid(field, `there is no volume "${name}"`);
    if (!found.configMap && !found.secret && mounted.has(name)) throw unsupported(field, "an emptyDir has one path");
    mounted.add(name);
  }
  for (const name of ["startupProbe", "readinessProbe", "livenessProbe"] as const) {
    const target = container[name]?.httpGet ?? container[name]?.tcpSocket;
    if (target && portOf(container, target.port) === undefined)
      throw invalid(`${CONTAINER_FIELD}.${name}`, `the container has no port named "${target.port}"`);
  }
}

/** Throws a `Problem` that names the field. */
export function podOf(blueprint: Blueprint): Pod {
  // YAML gives null for a key with nothing after it, which a pod takes as absent.
  const withoutNulls: unknown = JSON.parse(JSON.stringify(blueprint, (_key, value) => value ?? undefined));
  const { data, error } = blueprintSchema.safeParse(withoutNulls);
  if (error) throw refusalOf(error);
  const { spec } = data.podTemplate;
  const pod = { ...spec, container: spec.containers[0], claims: data.volumeClaimTemplates };
  checkReferences(pod);
  return pod;
}
