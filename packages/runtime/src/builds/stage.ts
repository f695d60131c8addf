import { messageOf } from "@varve/native/portable";
import { LayerOpener } from "@varve/oci-lazy";
import { within } from "../async/settle.ts";
import type { Content } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Host } from "../machine/host.ts";
import { fingerprintOf } from "../snapshots/templates.ts";
import { archiveEntries } from "./copy/archive.ts";
import type { Entry } from "./copy/entry.ts";
import { stageEntries } from "./copy/stage-files.ts";
import { type ChainParts, LayerChain } from "./layer-chain.ts";
import type { BuildLog } from "./log.ts";
import type { Ground } from "./origins.ts";
import type { CopyStep, Dialect, Step } from "./plan.ts";
import { type DiskAction, inputsOf, perform, type Settings, settingsAfter } from "./steps.ts";
import { Workshop } from "./workshop.ts";

/** Part of every cached step's key. Raise it when a step would write something else. */
export const STEPS_VERSION = 1;
const STEP_HOURS_MAX = 6;
/** Reading files takes little. */
const SOURCE_SHAPE = { cpuCount: 1, memoryMiB: 256 };

export interface StageParts extends ChainParts {
  readonly host: Host;
  readonly dialect: Dialect;
  readonly log: BuildLog;
  /** The stages before this one. */
  readonly earlier: readonly Ground[];
}

/** Runs one stage's steps. It boots a machine only at the first that is not cached. */
export class StageRun implements AsyncDisposable {
  readonly #parts: StageParts;
  readonly #ground: Ground;
  readonly #chain: LayerChain;
  #settings: Settings;
  #forced: boolean;
  #workshop: Workshop | undefined;
  /** The machine of the stage that was last copied from. Such steps come in runs, and a boot costs more than most. */
  #source: { readonly stage: number; readonly workshop: Workshop } | undefined;

  constructor(parts: StageParts, ground: Ground, force: boolean) {
    this.#parts = parts;
    this.#ground = ground;
    this.#chain = new LayerChain(parts, ground.content.disk);
    this.#settings = { ...ground.content.defaults, buildEnv: ground.details.buildEnv ?? {} };
    this.#forced = force;
  }

  /** What the steps so far have made. */
  get result(): Ground {
    const { buildEnv, ...defaults } = this.#settings;
    const disk = this.#chain.layers;
    const content = { ...this.#ground.content, defaults, disk, sharedDiskLayers: disk.length };
    return { ...this.#ground, content, details: { ...this.#ground.details, buildEnv } };
  }

  provision(): Promise<void> {
    return this.#attempt("Add the user and the usual tools", () => this.#write({ type: "provision" }, this.#settings));
  }

  step(step: Step, title: string): Promise<void> {
    this.#forced ||= step.force ?? false;
    return this.#attempt(title, async () => {
      const settings = settingsAfter(this.#parts.dialect, this.#settings, step);
      if (step.type !== "env") await this.#write(step, settings);
      this.#settings = settings;
    });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await using _chain = this.#chain;
    await using _workshop = this.#workshop;
    await this.#closeSource();
  }

  async #closeSource(): Promise<void> {
    await using _workshop = this.#source?.workshop;
    this.#source = undefined;
  }

  async #attempt(title: string, work: () => Promise<void>): Promise<void> {
    const { log, signal } = this.#parts;
    log.say(title);
    try {
      await work();
    } catch (cause) {
      signal.throwIfAborted();
      throw new RuntimeError("BAD_REQUEST", `${title} failed. ${messageOf(cause)}`, { cause });
    }
  }

  async #write(action: DiskAction, settings: Settings): Promise<void> {
    const { host, dialect, log, lease, signal } = this.#parts;
    const own = inputsOf(dialect, settings, action);
    if (own === undefined) return;
    const source = action.type === "copy" && "stage" in action.from && this.#parts.earlier[action.from.stage];
    const sourceLayers = source && (await this.#chain.digestsOf(source.content.disk));
    const inputs = fingerprintOf([STEPS_VERSION, this.#ground.content.diskMiB, own, sourceLayers]);
    let warnings = this.#forced ? undefined : await this.#chain.reuse(inputs);
    if (warnings) log.say("CACHED");
    else {
      const { content, needsGrowing } = this.result;
      this.#workshop ??= await Workshop.open(host, content, { needsGrowing, lease, signal });
      await using sources = new AsyncDisposableStack();
      const { guest } = this.#workshop;
      const entriesOf = await this.#sourceOf(action, sources);
      const work = perform({ dialect, settings, guest, signal, onLine: log.output, entriesOf }, action);
      const late = (): Error => new RuntimeError("BAD_REQUEST", `A step may take ${STEP_HOURS_MAX} hours.`);
      warnings = await within(STEP_HOURS_MAX * 3600_000, work, late, signal);
      if (await this.#chain.add(inputs, await this.#workshop.seal(signal), warnings)) {
        await this.#workshop[Symbol.asyncDispose]();
        this.#workshop = undefined;
      }
    }
    for (const warning of warnings) log.say(warning, "warn");
  }

  async #sourceOf(
    action: DiskAction,
    cleanup: AsyncDisposableStack,
  ): Promise<(step: CopyStep) => AsyncIterable<Entry>> {
    const { host, cache, earlier, lease, signal } = this.#parts;
    // A command may take hours.
    if (action.type === "run") await this.#closeSource();
    if (action.type !== "copy") return async function* () {};
    if ("stage" in action.from) {
      const { stage } = action.from;
      if (this.#source?.stage !== stage) await this.#closeSource();
      const content: Content = { ...earlier[stage].content, ...SOURCE_SHAPE };
      this.#source ??= { stage, workshop: await Workshop.open(host, content, { onlyToRead: true, lease, signal }) };
      const { guest } = this.#source.workshop;
      return (step) => stageEntries(guest, step.sources);
    }
    const blob = await cache.findArchive(action.from.archive, lease, signal);
    if (!blob) throw new RuntimeError("BAD_REQUEST", "Its files were never uploaded, or have expired. Build again.");
    const opener = cleanup.use(new LayerOpener());
    return (step) => archiveEntries(opener.stream(host.store.blobs.locate(blob), signal), step.sources);
  }
}
