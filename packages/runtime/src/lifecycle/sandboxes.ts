import { RuntimeError } from "../errors.ts";
import type { Guest } from "../guest/index.ts";
import { describeSandbox, type SandboxInfo, type SnapshotInfo } from "../info.ts";
import { idOf } from "../metrics/operations.ts";
import type { Settings } from "../model.ts";
import type { NetworkPolicy } from "../network/policy.ts";
import type { Publisher } from "../snapshots/publisher.ts";
import type { LogEntry } from "../store/logs.ts";
import type { SandboxQuery, SandboxRecord } from "../store/sandbox-records.ts";
import type { VolumeMount } from "../volumes/mounts.ts";
import { type ForkOptions, forkSandbox, type SnapshotOptions, takeSnapshot } from "./branching.ts";
import {
  type ColdRequest,
  type CreateRequest,
  type CreationParts,
  createFromImage,
  createFromSnapshot,
} from "./creation.ts";
import type { Extension, ExtensionParams } from "./extension.ts";
import type { MetricsSample } from "./journal.ts";
import type { Monitor } from "./monitor.ts";
import type { Quota } from "./quotas.ts";
import { checkAllowed, sandboxNotFound, sandboxPaused } from "./states.ts";
import { inTurn, recordOf } from "./turns.ts";

/** The time that a sandbox gets when traffic wakes it. */
const WAKE_TIMEOUT_MS = 300_000;

export interface ResumeOptions {
  readonly timeoutMs: number;
  /** False boots from the paused disk. */
  readonly memory?: boolean;
  /** By default what it was. */
  readonly onTimeout?: Settings["onTimeout"];
}

interface Parts extends CreationParts {
  readonly publisher: Publisher;
  readonly monitor: Monitor;
  readonly extension: Extension | undefined;
}

/** A server's sandboxes. `states.ts` says what each call does to concurrent ones. */
export class Sandboxes {
  readonly #parts: Parts;

  constructor(parts: Parts) {
    this.#parts = parts;
  }

  /** Looks in this server's records alone. */
  find(id: string): SandboxInfo | undefined {
    const record = this.#parts.host.store.sandboxes.get(id);
    return record && this.#describe(record);
  }

  /** Also finds a sandbox that another server paused. With `team`, any other team's is not found. */
  async get(id: string, { team }: { readonly team?: string } = {}): Promise<SandboxInfo> {
    const record = await recordOf(this.#parts, id);
    if (team !== undefined && record?.settings.team !== team) throw sandboxNotFound(id);
    return this.#described(checkAllowed("connect", id, record));
  }

  list(query: SandboxQuery = {}): SandboxInfo[] {
    return this.#parts.host.store.sandboxes.list(query).flatMap((record) => this.#describe(record) ?? []);
  }

  count(query: SandboxQuery = {}): number {
    return this.#parts.host.store.sandboxes.count(query);
  }

  /** From now on, each start asks `quotaOf` what its team may have. */
  limitTeams(quotaOf: (team: string) => Quota | undefined): void {
    this.#parts.transitions.quotas.quotaOf = quotaOf;
  }

  /** By team, what counts against its quota: sandboxes that run, are starting or are shelved. */
  teamUse(): ReadonlyMap<string, Required<Quota>> {
    return this.#parts.transitions.quotas.uses;
  }

  async create(request: CreateRequest): Promise<SandboxInfo> {
    return this.#described(
      await this.#parts.host.operations.time("create", idOf, (timed) =>
        createFromSnapshot(this.#parts, request, timed),
      ),
    );
  }

  async createCold(request: ColdRequest): Promise<SandboxInfo> {
    return this.#described(
      await this.#parts.host.operations.time("create_cold", idOf, (timed) =>
        createFromImage(this.#parts, request, timed),
      ),
    );
  }

  /** Marks a request as open. A node that is short of memory pauses such a sandbox last. */
  use(id: string): Disposable {
    return this.#parts.transitions.residents.activity.use(id);
  }

  /** Gives the guest once no transition is under way, and wakes the sandbox if it wakes on traffic. */
  async enter(id: string, { signal }: { readonly signal?: AbortSignal } = {}): Promise<Guest> {
    const { transitions } = this.#parts;
    // Wrapped, so that a guest that is slow to answer does not hold the sandbox's turn.
    const reach = async (record: SandboxRecord): Promise<{ guest: Promise<Guest> } | undefined> => {
      if (record.standing.state === "paused") {
        if (!record.settings.wakeOnTraffic) throw sandboxPaused(id);
        if (!(await transitions.resume(record, WAKE_TIMEOUT_MS, true))) return undefined;
      }
      transitions.residents.activity.touch(id);
      return { guest: transitions.residents.machineOf(id).guest() };
    };
    return (await inTurn(this.#parts, "connect", id, reach, signal)).guest;
  }

  /** Resumes a paused sandbox, or gives a running one at least `timeoutMs` more. */
  connect(id: string, options: ResumeOptions): Promise<{ sandbox: SandboxInfo; resumed: boolean }> {
    return inTurn(this.#parts, "connect", id, async (record) => {
      const resumed = record.standing.state === "paused";
      if (!resumed) this.#setDeadline(record, Math.max(record.endsAt, Date.now() + options.timeoutMs));
      else if (!(await this.#resume(record, options))) return undefined;
      return { sandbox: await this.get(id), resumed };
    });
  }

  resume(id: string, options: ResumeOptions): Promise<SandboxInfo> {
    return inTurn(this.#parts, "resume", id, async (record) =>
      (await this.#resume(record, options)) ? this.get(id) : undefined,
    );
  }

  /** With `memory: false` only the disk is kept, and the next resume is a boot. */
  pause(id: string, { memory = true } = {}): Promise<SandboxInfo> {
    const { transitions } = this.#parts;
    return inTurn(this.#parts, memory ? "pause" : "pause-disk", id, async (record) => {
      if (record.standing.state === "paused") transitions.unshelve(id);
      else await transitions.pause(record, { memory });
      await this.#settle(record);
      return this.get(id);
    });
  }

  /** Replaces the policy of a running sandbox. */
  async setNetwork(id: string, network: NetworkPolicy): Promise<void> {
    const { host, transitions } = this.#parts;
    await inTurn(this.#parts, "configure", id, async (record) => {
      const { link } = transitions.residents.machineOf(id).footprint;
      await using undo = new AsyncDisposableStack();
      await link.apply(network);
      undo.defer(() => link.apply(record.settings.network ?? {}));
      host.store.sandboxes.update({ ...record, settings: { ...record.settings, network } });
      undo.move();
      transitions.journal.log(id, "Network policy changed");
      return true;
    });
  }

  /** Mounts a volume or a shared workspace of the sandbox's team. */
  async mount(id: string, mount: VolumeMount): Promise<void> {
    const { mounts, residents } = this.#parts.transitions;
    await inTurn(this.#parts, "configure", id, async ({ settings: { team } }) => {
      await mounts.mount({ id, team }, residents.machineOf(id), mount);
      return true;
    });
  }

  /** Without `force`, a mount that is in use stays. */
  async unmount(id: string, path: string, { force = false } = {}): Promise<void> {
    const { mounts, residents } = this.#parts.transitions;
    await inTurn(this.#parts, "configure", id, async () => {
      await mounts.unmount(id, residents.machineOf(id), path, force);
      return true;
    });
  }

  /** The extension says what the patch means. Gives the new parameters. */
  patchExtensionParams(id: string, patch: unknown): Promise<ExtensionParams> {
    const { host, extension } = this.#parts;
    return inTurn(this.#parts, "configure", id, async (record) => {
      if (!extension)
        throw new RuntimeError("BAD_REQUEST", "This server has no extension. Start it with --extension-url.");
      const extensionParams = await extension.patchParams({ sandboxId: id, patch });
      host.store.sandboxes.update({ ...record, settings: { ...record.settings, extensionParams } });
      return extensionParams;
    });
  }

  /** Oldest first, and for a running sandbox up to now. */
  async metrics(id: string): Promise<readonly MetricsSample[]> {
    await this.get(id);
    await this.#parts.monitor.refresh(id);
    return this.#parts.transitions.journal.samples(id);
  }

  /** Oldest first. A lost sandbox has its log for as long as its loss is remembered. `team` is as for `get`. */
  async logs(id: string, { team }: { readonly team?: string } = {}): Promise<readonly LogEntry[]> {
    const record = await recordOf(this.#parts, id);
    if (!record || (team !== undefined && record.settings.team !== team)) throw sandboxNotFound(id);
    return this.#parts.transitions.journal.entries(id);
  }

  /** Adds to a running sandbox's log. */
  log(id: string, { message, ...rest }: Pick<LogEntry, "message"> & Partial<Pick<LogEntry, "level" | "fields">>): void {
    const { residents, journal } = this.#parts.transitions;
    if (residents.find(id)) journal.log(id, message, rest);
  }

  /** Counts from now. */
  async setTimeout(id: string, timeoutMs: number, { onlyExtend = false } = {}): Promise<void> {
    await inTurn(this.#parts, "timeout", id, (record) => {
      this.#setDeadline(record, Math.max(onlyExtend ? record.endsAt : 0, Date.now() + timeoutMs));
      return true;
    });
  }

  /** How long it may stay paused, or with `undefined` for ever. A paused sandbox's time counts from now. */
  async setRetention(id: string, retentionMs: number | undefined): Promise<void> {
    const { host, transitions } = this.#parts;
    await inTurn(this.#parts, "retain", id, async (record) => {
      const settings = { ...record.settings, retentionMs };
      if (record.standing.state === "paused") return (await transitions.renewPause(record, settings)) || undefined;
      host.store.sandboxes.update({ ...record, settings });
      return true;
    });
  }

  async kill(id: string): Promise<void> {
    await inTurn(this.#parts, "kill", id, async (record) => {
      if (!(await this.#parts.transitions.kill(record))) return undefined;
      await this.#settle(record);
      return true;
    });
  }

  /** The sandbox runs on. A name moves from the snapshot that had it. */
  snapshot(id: string, options: SnapshotOptions = {}): Promise<SnapshotInfo> {
    return takeSnapshot(this.#parts, id, options);
  }

  /** Captures the sandbox once, and gives the outcome of each child's start. The parent runs on. */
  fork(id: string, options: ForkOptions): Promise<PromiseSettledResult<SandboxInfo>[]> {
    return this.#parts.host.operations.time("fork", id, (timed) => forkSandbox(this.#parts, id, options, timed));
  }

  #resume(record: SandboxRecord, { timeoutMs, memory = true, onTimeout }: ResumeOptions): Promise<boolean> {
    const settings = { ...record.settings, onTimeout: onTimeout ?? record.settings.onTimeout };
    return this.#parts.transitions.resume({ ...record, settings }, timeoutMs, memory);
  }

  #setDeadline(record: SandboxRecord, endsAt: number): void {
    const { sandboxes, ownership } = this.#parts.host.store;
    if (endsAt === record.endsAt) return;
    sandboxes.update({ ...record, endsAt });
    if (record.standing.state === "paused" || ownership.restores(record)) void ownership.announce(record.id);
  }

  /** So that the caller's next start, on any node, finds the share free. */
  #settle({ settings }: SandboxRecord): Promise<void> {
    return this.#parts.host.store.ownership.coordinator.settle(settings.team);
  }

  #describe(record: SandboxRecord): SandboxInfo | undefined {
    const { host, publisher, transitions } = this.#parts;
    return describeSandbox(host.store, publisher, record, transitions.residents.isShelved(record.id));
  }

  #described(record: SandboxRecord): SandboxInfo {
    const info = this.#describe(record);
    if (!info) throw sandboxNotFound(record.id);
    return info;
  }
}
