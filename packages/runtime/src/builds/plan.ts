// What a build is asked to do. Every text in it is literal, but for the values of an E2B plan's variables.
import { RuntimeError } from "../errors.ts";
import type { Command } from "../snapshots/details.ts";
import type { RegistryLogin } from "./registry-login.ts";

const STEPS_MAX = 1000;
const STAGES_MAX = 64;

export interface RunStep {
  readonly type: "run";
  readonly command: Command;
  readonly user?: string;
  /** For this step alone. The stage's variables win over them. */
  readonly arguments?: Readonly<Record<string, string>>;
  /** A script that names its own interpreter, which runs in place of `command`. */
  readonly script?: string;
}

export interface CopyStep {
  readonly type: "copy";
  /** An uploaded archive by its key, or an earlier stage by its index. */
  readonly from: { readonly archive: string } | { readonly stage: number };
  /** Paths there. A directory gives its contents. In a stage they may have wildcards. */
  readonly sources: readonly string[];
  readonly destination: string;
  /** `user[:group]`, by name or number. */
  readonly owner?: string;
  readonly mode?: number;
  /** Keeps the archive's owners, as for one that ADD unpacks. */
  readonly keepOwners?: boolean;
}

export type Action =
  | RunStep
  | CopyStep
  | { readonly type: "env"; readonly values: readonly (readonly [name: string, value: string])[] }
  | { readonly type: "workdir"; readonly path: string }
  | { readonly type: "user"; readonly name: string };

export type Step = Action & {
  /** How the log and a failure name it. */
  readonly label: string;
  /** Runs it and all after it, even if they are cached. */
  readonly force?: boolean;
};

export type Origin =
  | { readonly image: string; readonly login?: RegistryLogin }
  | { readonly template: string }
  | { readonly stage: number }
  | { readonly scratch: true };

export interface Stage {
  readonly from: Origin;
  readonly steps: readonly Step[];
}

/** Whose rules the steps follow. docs/templates.md lists the differences. */
export type Dialect = "e2b" | "docker";

export interface BuildPlan {
  readonly dialect: Dialect;
  /** The last one becomes the template. */
  readonly stages: readonly Stage[];
  /** With neither command, a template that it starts from gives its own. An empty one means none. */
  readonly startCommand?: Command;
  readonly readyCommand?: Command;
  /** Uses no cache. */
  readonly force?: boolean;
}

export function checkPlan({ stages }: BuildPlan): void {
  const refuse = (message: string): never => {
    throw new RuntimeError("BAD_REQUEST", message);
  };
  if (stages.length < 1 || stages.length > STAGES_MAX) refuse(`A build has 1 to ${STAGES_MAX} stages.`);
  if (stages.flatMap(({ steps }) => steps).length > STEPS_MAX) refuse(`A build may have ${STEPS_MAX} steps.`);
  for (const [index, { from, steps }] of stages.entries()) {
    const sources = [from, ...steps.flatMap((step) => (step.type === "copy" ? [step.from] : []))];
    if (sources.some((source) => "stage" in source && !(source.stage >= 0 && source.stage < index)))
      refuse("A stage can use only the stages before it.");
    const names = steps.flatMap((step) => (step.type === "env" ? step.values.map(([name]) => name) : []));
    const bad = names.find((name) => !/^[^=\0]+$/.test(name));
    if (bad !== undefined) refuse(`${JSON.stringify(bad.slice(0, 100))} cannot name a variable.`);
  }
}
