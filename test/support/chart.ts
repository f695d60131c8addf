import { join } from "node:path";
import type { V1Container, V1PodSpec } from "@kubernetes/client-node";
import { parseAllDocuments } from "yaml";
import { type Outcome, run } from "./run.ts";
import { tool } from "./tools.ts";

export const DEPLOY = join(import.meta.dirname, "../../deploy");
export const CHART = join(DEPLOY, "helm/varve");

/** Renders the chart for the namespace `varve`, with these values over the example's. */
export function helmTemplate(values: object = {}): Promise<Outcome> {
  const files = ["--values", join(CHART, "example-values.yaml"), "--values", "-"];
  const args = ["template", "varve", CHART, "--kubeconfig=/dev/null", "--namespace=varve", ...files];
  return run(tool("helm"), args, { input: JSON.stringify(values) });
}

export async function renderChart(values?: object): Promise<string> {
  const { status, stdout, stderr } = await helmTemplate(values);
  if (status !== 0) throw new Error(stderr);
  return stdout;
}

export function containerOf(manifests: string, name: string): V1Container {
  const pods = parseAllDocuments(manifests).map((one): V1PodSpec | undefined => one.toJS()?.spec?.template?.spec);
  const container = pods.flatMap((pod) => pod?.containers ?? []).find((one) => one.name === name);
  if (!container) throw new Error(`The chart has no container ${name}.`);
  return container;
}

/** What a kubelet would run. `given` has the pod's fields by their paths, and the Secret's entries by their keys. */
export function processOf(
  { command = [], args = [], env: entries = [] }: V1Container,
  given: Record<string, string>,
): { argv: string[]; env: Record<string, string> } {
  const env: Record<string, string> = {};
  const lookUp = (from: Record<string, string>, name = ""): string => {
    if (name in from) return from[name];
    throw new Error(`Nothing gives ${name} a value.`);
  };
  const expand = (text: string): string => text.replace(/\$\((\w+)\)/g, (_, name) => lookUp(env, name));
  for (const { name, value, valueFrom } of entries) {
    const source = valueFrom?.fieldRef?.fieldPath ?? valueFrom?.secretKeyRef?.key;
    env[name] = value === undefined ? lookUp(given, source) : expand(value);
  }
  return { argv: [...command, ...args].map(expand), env };
}

export function probesOf({ startupProbe, readinessProbe, livenessProbe, ports = [] }: V1Container): URL[] {
  return [startupProbe, readinessProbe, livenessProbe].map((probe) => {
    const port = ports.find(({ name }) => name === probe?.httpGet?.port)?.containerPort;
    return new URL(`http://127.0.0.1:${port}${probe?.httpGet?.path}`);
  });
}
