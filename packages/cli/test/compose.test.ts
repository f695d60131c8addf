import { readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { parse } from "yaml";
import { DEPLOY } from "../../../test/support/chart.ts";
import { run, VARVE } from "../../../test/support/run.ts";

interface Service {
  readonly entrypoint: string[];
  readonly command: string[];
  readonly environment: Record<string, string>;
  readonly healthcheck: { readonly test: string[] };
}

const text = readFileSync(join(DEPLOY, "compose.yaml"), "utf8")
  .replace(/\$\{\w+:-([^}]*)\}/g, "$1")
  .replace(/\$\{(\w+):\?[^}]*\}/g, "the-value-of-$1");
const services: Record<string, Service> = parse(text, { merge: true }).services;

test.for(["node-1", "node-2", "gateway"])("varve takes the settings of Compose's %s", async (name) => {
  const { entrypoint, command, environment, healthcheck } = services[name];
  const [program, ...args] = [...entrypoint, ...command].slice(["tini", "--"].length);
  const argv = program === "varve-node" ? ["serve", ...args] : args;
  const { stdout: shown, ...rest } = await run(VARVE, [...argv, "--show-config"], { env: environment });
  // An unknown variable is only a warning.
  expect(rest).toEqual({ status: 0, stderr: "" });
  expect(shown).toMatch(new RegExp(`metrics-port +${new URL(healthcheck.test.at(-1) ?? "").port}\\b`));
  if (program === "varve-node") expect(shown).toMatch(new RegExp(`node-name +"${environment.DRAIN_NODE}"`));
});
