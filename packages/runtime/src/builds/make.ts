// From a plan to a captured machine.
import { blobsOf } from "../content.ts";
import type { Host } from "../machine/host.ts";
import { whyNotRunnable } from "../machine/launch.ts";
import type { Catalog } from "../snapshots/catalog.ts";
import type { Details } from "../snapshots/details.ts";
import { type Draft, fingerprintOf } from "../snapshots/templates.ts";
import { bake } from "./bake.ts";
import { BuildCache } from "./cache.ts";
import { commandText } from "./commands.ts";
import { type Ground, type OriginParts, resolveOrigin, type Start } from "./origins.ts";
import type { BuildPlan, Stage } from "./plan.ts";
import type { TeamQueue } from "./queue.ts";
import { STEPS_VERSION, StageRun } from "./stage.ts";
import { spawnOptionsOf } from "./steps.ts";

const LABEL_CHARACTERS_MAX = 200;

export interface MakeParts extends OriginParts {
  readonly team: string;
  /** Finding out whether anything has changed takes its turn here, and never waits for a build that boots. */
  readonly resolving: TeamQueue;
  readonly booting: TeamQueue;
  readonly catalog: Catalog;
  /** What is kept until the template has its names. */
  readonly held: AsyncDisposableStack;
}

function shortened(text: string): string {
  const line = text
    .slice(0, 4 * LABEL_CHARACTERS_MAX)
    .replace(/[\s\p{Cc}]+/gu, " ")
    .trim();
  return line.length > LABEL_CHARACTERS_MAX ? `${line.slice(0, LABEL_CHARACTERS_MAX)}…` : line;
}

/** The lease pins what it gives. */
export async function make(parts: MakeParts, plan: BuildPlan): Promise<Draft> {
  const { host, team, log, signal, resolving, booting } = parts;
  const starts = await resolving.run(team, async () => {
    const all: (Start | undefined)[] = [];
    for (const { from } of plan.stages) {
      signal.throwIfAborted();
      all.push("stage" in from ? undefined : await resolveOrigin(parts, from));
    }
    return all;
  });
  const recipe = await recipeOf(host, plan, starts);
  const isForced = plan.force || plan.stages.some(({ steps }) => steps.some((step) => step.force));
  const current = isForced ? undefined : await findCurrent(parts, recipe);
  if (current) return current;
  const { fellows } = host.store.repository;
  if (fellows && !isForced) {
    const onWait = (): void => log.say("Waiting for the same build, which is under way elsewhere");
    parts.held.use(await fellows.lock(`build ${team} ${recipe}`, { signal, onWait }));
    await parts.catalog.refreshAnew();
    const theirs = await findCurrent(parts, recipe);
    if (theirs) return theirs;
  }
  const ahead = booting.aheadOf(team);
  if (ahead > 0) log.say(`Queued behind ${ahead} other builds`);
  return booting.run(team, async () => {
    signal.throwIfAborted();
    const meanwhile = isForced ? undefined : await findCurrent(parts, recipe);
    return meanwhile ?? finish(parts, plan, recipe, await runStages(parts, plan, starts));
  });
}

async function recipeOf(host: Host, plan: BuildPlan, starts: readonly (Start | undefined)[]): Promise<string> {
  const stages = plan.stages.map(({ from, steps }, index) => {
    const { cpuCount, memoryMiB, diskMiB } = starts[index]?.content ?? {};
    const actions = steps.map(({ label: _label, force: _force, ...action }) => action);
    return ["stage" in from ? from : starts[index]?.identity, cpuCount, memoryMiB, diskMiB, actions];
  });
  const { dialect, startCommand, readyCommand } = plan;
  const { fingerprint } = await host.bootFiles();
  return fingerprintOf([STEPS_VERSION, dialect, stages, startCommand, readyCommand, fingerprint]);
}

async function findCurrent({ host, team, log, lease, signal }: MakeParts, recipe: string): Promise<Draft | undefined> {
  const { snapshots, blobs, transfers } = host.store;
  const found = snapshots.withRecipe(team, recipe).find(({ content }) => !whyNotRunnable(host, content));
  if (!found) return undefined;
  const { content, details } = found;
  blobs.pin(lease.id, blobsOf(content));
  if (!(await transfers.holdSnapshot(found, signal))) return undefined;
  log.say("Nothing has changed, so every step is CACHED");
  return { team, recipe, details, content };
}

async function runStages(parts: MakeParts, plan: BuildPlan, starts: readonly (Start | undefined)[]): Promise<Ground> {
  const { host, team, log, lease, signal } = parts;
  const { dialect, stages, force = false } = plan;
  const earlier: Ground[] = [];
  const stageParts = {
    host,
    store: host.store,
    cache: new BuildCache(host.store, team),
    dialect,
    log,
    lease,
    signal,
    earlier,
  };
  const total = stages.reduce((sum, { steps }) => sum + steps.length, 0);
  let number = 0;

  const runStage = async ({ from, steps }: Stage, start: Start | undefined): Promise<Ground> => {
    let ground: Ground = start ?? earlier["stage" in from ? from.stage : -1];
    const lacksUser = dialect === "e2b" && !ground.details.provisioned;
    if (lacksUser) {
      const { content, details } = ground;
      const defaults = { ...content.defaults, ...(start?.isImage && { user: "user", workingDir: "" }) };
      ground = { ...ground, content: { ...content, defaults }, details: { ...details, provisioned: true } };
    }
    await using run = new StageRun(stageParts, ground, force);
    if (lacksUser) await run.provision();
    for (const step of steps) {
      log.step = String(++number);
      await run.step(step, `[${number}/${total}] ${shortened(step.label)}`);
    }
    return run.result;
  };
  for (const [index, stage] of stages.entries()) earlier.push(await runStage(stage, starts[index]));
  return earlier[earlier.length - 1];
}

async function finish(parts: MakeParts, plan: BuildPlan, recipe: string, ground: Ground): Promise<Draft> {
  const { host, team, log, lease, signal } = parts;
  const { content, needsGrowing } = ground;
  const inherits = plan.startCommand === undefined && plan.readyCommand === undefined;
  const { startCommand, readyCommand } = inherits ? ground.details : plan;
  const { env, ...current } = spawnOptionsOf(plan.dialect, {
    ...content.defaults,
    buildEnv: ground.details.buildEnv ?? {},
  });
  // Inherited commands run as they did, whatever USER and WORKDIR have come since.
  const startedAs = (inherits && ground.details.startedAs) || current;
  const details: Details = { ...ground.details, startCommand, readyCommand, startedAs };
  log.step = "finalize";
  log.say("Booting the template");
  if (startCommand) log.say(`Start command: ${shortened(commandText(startCommand))}`);
  if (readyCommand) log.say(`Ready command: ${shortened(commandText(readyCommand))}`);
  const spawn = { ...startedAs, env };
  const captured = await bake(host, content, { details, spawn, needsGrowing, lease, signal, onLine: log.output });
  log.say("Publishing");
  return { team, recipe, details, content: captured };
}
