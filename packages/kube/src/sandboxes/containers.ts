import type { Context } from "../context.ts";
import { condition, timestamp } from "../control/conditions.ts";
import type { Condition } from "../control/objects.ts";
import { type ContainerStatus, SANDBOX, type Sandbox } from "../kinds.ts";
import { commandOf, environmentOf } from "../pod/environment.ts";
import { filesOf, writeFiles } from "../pod/files.ts";
import type { Pod } from "../pod/schema.ts";
import { Sources } from "../pod/sources.ts";
import { imageConfigOf, type Machine } from "../varve/machines.ts";
import { type Exit, Run } from "./run.ts";

/** The kubelet's: the first restart comes at once, and a run of `stable` forgives the earlier ones. */
const RESTART_MS = { second: 10_000, max: 300_000, stable: 600_000 };
/** A guest decides how soon it answers, and must not keep its Sandbox from being deleted. */
const START_MS = 60_000;
/** Keeps a stream that breaks at once from making a tight loop. */
const REATTACH_MS = 100;

export interface Progress {
  readonly container: ContainerStatus;
  readonly ready: Condition;
  readonly finished?: Condition;
  readonly waitMs?: number;
}

export const notReady = (message: string): Condition => condition("Ready", false, "DependenciesNotReady", message);

function started({ restartCount, crashes, lastExit }: ContainerStatus, pid: number | undefined): ContainerStatus {
  return { pid, startedAt: timestamp(), restartCount: restartCount + (lastExit ? 1 : 0), crashes, lastExit };
}

function ended({ restartCount, crashes = 0, startedAt = "" }: ContainerStatus, exit: Exit): ContainerStatus {
  const wasStable = Date.now() - Date.parse(startedAt) > RESTART_MS.stable;
  return { restartCount, crashes: wasStable ? 1 : crashes + 1, lastExit: { ...exit, at: timestamp() } };
}

/** What holds while the command does not run, unless it is time to start it. */
function afterExit(container: ContainerStatus, { restartPolicy }: Pod): Progress | undefined {
  const { startedAt, lastExit, crashes = 0 } = container;
  if (startedAt || !lastExit) return undefined;
  const message = `The command exited with ${lastExit.code}. ${lastExit.message ?? ""}`.trim();
  if (restartPolicy === "Never" || (restartPolicy === "OnFailure" && lastExit.code === 0)) {
    const reason = lastExit.code === 0 ? "PodSucceeded" : "PodFailed";
    const [ready, finished] = [
      condition("Ready", false, reason, message),
      condition("Finished", true, reason, message),
    ];
    return { container, ready, finished };
  }
  const pauseMs = crashes < 2 ? 0 : Math.min(RESTART_MS.max, RESTART_MS.second * 2 ** (crashes - 2));
  const waitMs = Date.parse(lastExit.at) + pauseMs - Date.now();
  return waitMs > 0 ? { container, waitMs, ready: notReady(`CrashLoopBackOff: ${message}`) } : undefined;
}

/** The kubelet's part: keeps each Sandbox's command running as its restart policy says. */
export class Containers {
  readonly #context: Context;
  /** By the Sandbox's UID. */
  readonly #runs = new Map<string, Run>();

  constructor(context: Context) {
    this.#context = context;
    context.signal.addEventListener("abort", () => {
      for (const run of this.#runs.values()) run[Symbol.dispose]();
    });
  }

  async advance(sandbox: Sandbox, pod: Pod, machine: Machine): Promise<Progress> {
    const { manager } = this.#context;
    let container = sandbox.status?.container ?? { restartCount: 0 };
    if (this.#runs.get(sandbox.metadata.uid)?.isCut) this.drop(sandbox);
    const known = this.#runs.get(sandbox.metadata.uid);
    const resting = known ? undefined : afterExit(container, pod);
    if (resting) return resting;
    const run = known ?? (await this.#open(sandbox, pod, machine, container));
    if (!container.startedAt) container = started(container, run.pid);
    if (!run.exit) {
      const ready = run.ready
        ? condition("Ready", true, "DependenciesReady", "The sandbox is ready.")
        : notReady("The container's probes do not pass.");
      return { container: { ...container, ready: run.ready }, ready };
    }
    container = ended(container, run.exit);
    // The guest soon forgets an exit, so it is stored before the run is let go.
    await manager.setStatus(SANDBOX, sandbox, { container });
    this.drop(sandbox);
    const resumes = {
      container,
      ready: notReady(`The command exited with ${run.exit.code}, and starts again.`),
      waitMs: 0,
    };
    return afterExit(container, pod) ?? resumes;
  }

  /** Gives the command its grace period. */
  async stop(sandbox: Sandbox): Promise<void> {
    await this.#runs.get(sandbox.metadata.uid)?.stop();
    this.drop(sandbox);
  }

  /** Stops watching. The command goes on. */
  drop({ metadata: { uid } }: Sandbox): void {
    this.#runs.get(uid)?.[Symbol.dispose]();
    this.#runs.delete(uid);
  }

  async #open(sandbox: Sandbox, pod: Pod, machine: Machine, { pid, startedAt, ready }: ContainerStatus): Promise<Run> {
    const { manager, varve, signal } = this.#context;
    const onChange = (): void => manager.enqueue(SANDBOX, sandbox.metadata, run.isCut ? REATTACH_MS : 0);
    const run: Run = new Run(varve.envd(machine), pod, signal, onChange);
    using undo = new DisposableStack();
    undo.use(run);
    using _patience = setTimeout(() => run[Symbol.dispose](), START_MS);
    if (pid !== undefined) await run.attach(pid);
    else if (!startedAt && !(await run.attach(undefined))) await this.#start(run, sandbox, pod, machine);
    if (!run.exit) run.probe(startedAt ? Date.parse(startedAt) : Date.now(), ready ?? false);
    this.#runs.set(sandbox.metadata.uid, run);
    undo.move();
    return run;
  }

  async #start(run: Run, sandbox: Sandbox, pod: Pod, machine: Machine): Promise<void> {
    const { manager, varve, signal } = this.#context;
    const sources = new Sources(manager.kube, sandbox.metadata.namespace);
    const environment = await environmentOf(sandbox, pod, sources);
    // With fsGroup the container's user must be able to read files of any mode, so it owns them.
    using owner = varve.envd(machine, pod.securityContext.fsGroup === undefined ? "0" : undefined);
    using _patience = setTimeout(() => owner[Symbol.dispose](), START_MS);
    await writeFiles(owner, pod, await filesOf(pod, sources), signal);
    const command = commandOf(pod.container, imageConfigOf(machine), environment);
    if (command.length > 0) await run.start(command, environment);
  }
}
