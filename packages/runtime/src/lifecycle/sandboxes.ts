import { blobsOf, type Content } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Guest } from "../guest/index.ts";
import { newId, newToken } from "../ids.ts";
import { describeSandbox, describeSnapshot, type SandboxInfo, type SnapshotInfo } from "../info.ts";
import type { Host } from "../machine/host.ts";
import type { WarmPools } from "../machine/pool.ts";
import type { Settings } from "../model.ts";
import { type Catalog, snapshotNotFound } from "../snapshots/catalog.ts";
import type { Publisher } from "../snapshots/publisher.ts";
import type { Templates } from "../snapshots/templates.ts";
import { checkedName } from "../store/names.ts";
import type { SandboxQuery, SandboxRecord } from "../store/sandbox-records.ts";
import { documentKey } from "../store/snapshots.ts";
import { withOwnTokens } from "./identity.ts";
import { checkAllowed, type Operation, sandboxNotFound, sandboxPaused } from "./states.ts";
import type { Transitions } from "./transitions.ts";

export const FORK_CHILDREN_MAX = 100;
/** The time that a sandbox gets when traffic wakes it. */
const WAKE_TIMEOUT_MS = 300_000;

export interface CreateRequest {
  /** The ID or name of a template or a snapshot. */
  readonly template: string;
  readonly timeoutMs: number;
  readonly metadata?: Readonly<Record<string, string>>;
  readonly env?: Readonly<Record<string, string>>;
  /** Whether it gets an access token, and a traffic token. */
  readonly secure?: boolean;
  readonly privateTraffic?: boolean;
  readonly onTimeout?: Settings["onTimeout"];
  readonly wakeOnTraffic?: boolean;
}

export interface ResumeOptions {
  readonly timeoutMs: number;
  /** False boots from the paused disk. */
  readonly memory?: boolean;
}

interface Parts {
  readonly host: Host;
  readonly transitions: Transitions;
  readonly catalog: Catalog;
  readonly publisher: Publisher;
  readonly pools: WarmPools;
  readonly templates: Templates;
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

  /** Also finds a sandbox that another server paused. */
  async get(id: string): Promise<SandboxInfo> {
    return this.#described(checkAllowed("connect", id, await this.#record(id)));
  }

  list(query: SandboxQuery = {}): SandboxInfo[] {
    return this.#parts.host.store.sandboxes.list(query).flatMap((record) => this.#describe(record) ?? []);
  }

  async create(request: CreateRequest): Promise<SandboxInfo> {
    const { host, catalog, pools, templates, transitions } = this.#parts;
    const { blobs, transfers, snapshots } = host.store;
    host.background.signal.throwIfAborted();
    const { id } = catalog.known(request.template) ?? (await templates.obtain(request.template));
    const snapshot = snapshots.get(id);
    if (!snapshot) throw snapshotNotFound(request.template);
    const settings: Settings = {
      templateId: id,
      templateName: snapshots.namesOf(id)[0],
      metadata: { ...request.metadata },
      env: { ...request.env },
      accessToken: request.secure === false ? undefined : newToken(),
      trafficToken: request.privateTraffic ? newToken() : undefined,
      onTimeout: request.onTimeout ?? "kill",
      wakeOnTraffic: request.wakeOnTraffic ?? false,
    };
    using _lease = blobs.lease(blobsOf(snapshot.content));
    if (!(await transfers.hold(blobsOf(snapshot.content), documentKey(snapshot), host.background.signal))) {
      await host.store.repository.checkIdentity();
      snapshots.forget(id);
      throw snapshotNotFound(request.template);
    }
    catalog.markUsed(snapshot);
    return this.#described(await transitions.create(snapshot.content, settings, request.timeoutMs, pools.take(id)));
  }

  /** Gives the guest once no transition is under way, and wakes the sandbox if it wakes on traffic. */
  async enter(id: string, { signal }: { readonly signal?: AbortSignal } = {}): Promise<Guest> {
    const { transitions } = this.#parts;
    // Wrapped, so that a guest that is slow to answer does not hold the sandbox's turn.
    const { guest } = await this.#inTurn("connect", id, async (record) => {
      signal?.throwIfAborted();
      if (record.standing.state === "paused") {
        if (!record.settings.wakeOnTraffic) throw sandboxPaused(id);
        if (!(await transitions.resume(record, WAKE_TIMEOUT_MS, true))) return undefined;
      }
      return { guest: transitions.guestOf(id) };
    });
    return guest;
  }

  /** Resumes a paused sandbox, or gives a running one at least `timeoutMs` more. */
  connect(
    id: string,
    { timeoutMs, memory = true }: ResumeOptions,
  ): Promise<{ sandbox: SandboxInfo; resumed: boolean }> {
    return this.#inTurn("connect", id, async (record) => {
      const resumed = record.standing.state === "paused";
      if (!resumed) this.#setDeadline(record, Math.max(record.endsAt, Date.now() + timeoutMs));
      else if (!(await this.#parts.transitions.resume(record, timeoutMs, memory))) return undefined;
      return { sandbox: await this.get(id), resumed };
    });
  }

  resume(id: string, { timeoutMs, memory = true }: ResumeOptions): Promise<SandboxInfo> {
    return this.#inTurn("resume", id, async (record) =>
      (await this.#parts.transitions.resume(record, timeoutMs, memory)) ? this.get(id) : undefined,
    );
  }

  /** With `memory: false` only the disk is kept, and the next resume is a boot. */
  pause(id: string, { memory = true } = {}): Promise<SandboxInfo> {
    return this.#inTurn("pause", id, async (record) => {
      await this.#parts.transitions.pause(record, memory);
      return this.get(id);
    });
  }

  /** Counts from now. */
  async setTimeout(id: string, timeoutMs: number, { onlyExtend = false } = {}): Promise<void> {
    await this.#inTurn("timeout", id, async (record) => {
      this.#setDeadline(record, Math.max(onlyExtend ? record.endsAt : 0, Date.now() + timeoutMs));
      return true;
    });
  }

  async kill(id: string): Promise<void> {
    await this.#inTurn("kill", id, async (record) => (await this.#parts.transitions.kill(record)) || undefined);
  }

  /** The sandbox runs on. A name moves from the snapshot that had it. */
  async snapshot(
    id: string,
    options: { readonly name?: string; readonly memory?: boolean } = {},
  ): Promise<SnapshotInfo> {
    const { host, transitions, publisher } = this.#parts;
    const { snapshots } = host.store;
    const name = options.name === undefined ? undefined : checkedName(options.name);
    return this.#inTurn("snapshot", id, async (record) => {
      const head = { id: newId(), kind: "snapshot", sandboxId: id, durability: "captured", offered: false } as const;
      let info: SnapshotInfo | undefined;
      await transitions.capture(record, { memory: options.memory ?? true, wholeDisk: true }, (content) => {
        const snapshot = { ...head, createdAt: Date.now(), content };
        snapshots.insert(snapshot);
        if (name !== undefined) snapshots.bind(name, snapshot.id);
        info = describeSnapshot(host.store, publisher, snapshot);
      });
      publisher.enqueue(head.id);
      return info;
    });
  }

  /** Captures the sandbox once, and gives the outcome of each child's start. The parent runs on. */
  async fork(
    id: string,
    options: { readonly count: number; readonly timeoutMs: number },
  ): Promise<PromiseSettledResult<SandboxInfo>[]> {
    const { host, transitions } = this.#parts;
    const { count, timeoutMs } = options;
    if (!Number.isInteger(count) || count < 1 || count > FORK_CHILDREN_MAX) {
      throw new RuntimeError("BAD_REQUEST", `A fork has 1 to ${FORK_CHILDREN_MAX} children.`);
    }
    using lease = host.store.blobs.lease();
    const { content, settings } = await this.#inTurn("fork", id, async (record) => {
      let captured: Content | undefined;
      await transitions.capture(record, { memory: true, wholeDisk: false }, (content) => {
        host.store.blobs.pin(lease.id, blobsOf(content));
        captured = content;
      });
      return captured && { content: captured, settings: record.settings };
    });
    const startChild = async (): Promise<SandboxInfo> =>
      this.#described(await transitions.create(content, withOwnTokens(settings), timeoutMs));
    return await Promise.allSettled(Array.from({ length: count }, startChild));
  }

  /** `work` gives `undefined` if another server had taken the sandbox, which may have paused it again since. */
  #inTurn<T>(operation: Operation, id: string, work: (record: SandboxRecord) => Promise<T | undefined>): Promise<T> {
    const { host, transitions } = this.#parts;
    return transitions.turns.run(id, async () => {
      host.background.signal.throwIfAborted();
      const result = await work(checkAllowed(operation, id, await this.#record(id)));
      if (result !== undefined) return result;
      const again = await this.#record(id);
      const retried = again && (await work(checkAllowed(operation, id, again)));
      if (retried !== undefined) return retried;
      throw sandboxNotFound(id, "Another server has resumed or killed it.");
    });
  }

  async #record(id: string): Promise<SandboxRecord | undefined> {
    const { sandboxes } = this.#parts.host.store;
    const known = sandboxes.get(id);
    if (known) return known;
    await this.#parts.catalog.findPaused(id);
    return sandboxes.get(id);
  }

  #setDeadline(record: SandboxRecord, endsAt: number): void {
    if (endsAt !== record.endsAt) this.#parts.host.store.sandboxes.update({ ...record, endsAt });
  }

  #describe(record: SandboxRecord): SandboxInfo | undefined {
    return describeSandbox(this.#parts.host.store, this.#parts.publisher, record);
  }

  #described(record: SandboxRecord): SandboxInfo {
    const info = this.#describe(record);
    if (!info) throw sandboxNotFound(record.id);
    return info;
  }
}
