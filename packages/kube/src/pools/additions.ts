// What a claim may add to its template.
import { Problem } from "../control/conditions.ts";
import type { Blueprint, InjectionPolicy, SandboxClaim, SandboxTemplate } from "../kinds.ts";
import { blueprintOf } from "./members.ts";

const RESERVED_DOMAINS = ["kubernetes.io", "k8s.io", "agents.x-k8s.io", "varve.dev"];
const WORD = "[A-Za-z0-9]([\\w.-]{0,61}[A-Za-z0-9])?";
const KEY = new RegExp(`^([a-z0-9][a-z0-9.-]{0,252}/)?${WORD}$`);
const LABEL_VALUE = new RegExp(`^(${WORD})?$`);

const refusal = (reason: string, message: string): Problem => new Problem(reason, message, { retry: false });

function isWithin(key: string, domains: readonly string[]): boolean {
  const domain = key.slice(0, Math.max(0, key.indexOf("/")));
  return domains.some((one) => domain === one || domain.endsWith(`.${one}`));
}

export function checkMetadata(claim: SandboxClaim, template: SandboxTemplate, labelDomains: readonly string[]): void {
  for (const group of ["labels", "annotations"] as const) {
    const fixed = new Map(Object.entries(template.spec.podTemplate.metadata?.[group] ?? {}));
    for (const [key, value] of Object.entries(claim.spec.additionalPodMetadata?.[group] ?? {})) {
      const refuse = (why: string): Problem =>
        refusal("InvalidMetadata", `spec.additionalPodMetadata.${group}["${key}"]: ${why}.`);
      if (!KEY.test(key) || (group === "labels" && !LABEL_VALUE.test(value))) throw refuse("it is not well formed");
      if (group === "labels" && !isWithin(key, labelDomains))
        throw refuse(`its domain must be ${labelDomains.join(" or ")}`);
      if (group === "annotations" && isWithin(key, RESERVED_DOMAINS)) throw refuse("its domain is reserved");
      if ((fixed.get(key) ?? value) !== value) throw refuse("the template gives it another value");
    }
  }
}

interface Merge<Item> {
  readonly reason: string;
  readonly field: string;
  readonly policyField: string;
  readonly policy: InjectionPolicy | undefined;
  nameOf(item: Item): string | undefined;
}

function merge<Item>(own: readonly Item[], added: readonly Item[], rule: Merge<Item>): Item[] {
  const { reason, field, policyField, policy = "Disallowed", nameOf } = rule;
  const refuse = (why: string): Problem => refusal(reason, `spec.${field}: ${why}.`);
  const replacements = new Map(added.map((item) => [nameOf(item), item]));
  if (added.length > 0 && policy === "Disallowed") throw refuse(`the template's ${policyField} is Disallowed`);
  if (replacements.size < added.length) throw refuse("it has a name twice");
  const clash = own.map(nameOf).find((name) => replacements.has(name));
  if (clash !== undefined && policy !== "Overrides")
    throw refuse(`the template has "${clash}", and its ${policyField} is not Overrides`);
  const names = new Set(own.map(nameOf));
  return [
    ...own.map((item) => replacements.get(nameOf(item)) ?? item),
    ...added.filter((item) => !names.has(nameOf(item))),
  ];
}

/** The spec of a Sandbox that is made for the claim alone. REQUIRES: the template has been checked. */
export function blueprintFor({ spec: claim }: SandboxClaim, template: SandboxTemplate): Blueprint {
  type Variable = { readonly name: string };
  const { podTemplate, volumeClaimTemplates = [], service } = blueprintOf(template);
  const pod = podTemplate.spec as { containers: [{ name: string; env?: Variable[] }] };
  const [container] = pod.containers;
  const variables = (claim.env ?? []).map(({ name, value, containerName }) => {
    if (!containerName || containerName === container.name) return { name, value };
    throw refusal("EnvVarsInjectionRejected", `spec.env: the template has no container "${containerName}".`);
  });
  const env = merge<Variable>(container.env ?? [], variables, {
    reason: "EnvVarsInjectionRejected",
    field: "env",
    policyField: "envVarsInjectionPolicy",
    policy: template.spec.envVarsInjectionPolicy,
    nameOf: ({ name }) => name,
  });
  const volumes = merge(volumeClaimTemplates, claim.volumeClaimTemplates ?? [], {
    reason: "VolumeClaimTemplatesError",
    field: "volumeClaimTemplates",
    policyField: "volumeClaimTemplatesPolicy",
    policy: template.spec.volumeClaimTemplatesPolicy,
    nameOf: ({ metadata }) => metadata?.name,
  });
  const metadata = {
    labels: { ...podTemplate.metadata?.labels, ...claim.additionalPodMetadata?.labels },
    annotations: { ...podTemplate.metadata?.annotations, ...claim.additionalPodMetadata?.annotations },
  };
  return {
    podTemplate: { metadata, spec: { ...pod, containers: [{ ...container, env }] } },
    volumeClaimTemplates: volumes.length > 0 ? volumes : undefined,
    service,
  };
}
