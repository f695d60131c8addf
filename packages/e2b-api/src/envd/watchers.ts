// Both kinds of watcher: the one that streams, and the one that a client polls.
import { randomUUID } from "node:crypto";
import { posix } from "node:path";
import type { MessageInitShape } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";
import type { FileChange, Guest, GuestUser, Watch } from "@varve/runtime";
import { invalid } from "./call.ts";
import { entryInfoOf, METADATA_PREFIX } from "./entry-info.ts";
import { hasCode } from "./errors.ts";
import { EventType, type FilesystemEventSchema, type WatchRequest } from "./gen/filesystem_pb.ts";
import type { SandboxDirectory } from "./sandboxes.ts";

const WATCHERS_MAX = 128;
const QUEUED_EVENTS_MAX = 16384;
/** For names, paths, link targets and metadata, all of which the guest chooses. */
const QUEUED_CHARACTERS_MAX = 4 << 20;
const PAIR_COST = 64;
const SWEEP_MS = 60_000;
/** After this long, a paused sandbox's watchers are forgotten. */
const PAUSED_WATCHER_MS = 24 * 3600_000;

type FilesystemEvent = MessageInitShape<typeof FilesystemEventSchema>;

const TYPES = {
  create: EventType.CREATE,
  write: EventType.WRITE,
  remove: EventType.REMOVE,
  rename: EventType.RENAME,
  chmod: EventType.CHMOD,
};

/** Each key of metadata counts for what it takes to hold, however short it is. */
function charactersOf({ name = "", entry }: FilesystemEvent): number {
  const { path = "", symlinkTarget = "", owner = "", group = "", metadata = {} } = entry ?? {};
  const own = name.length + path.length + symlinkTarget.length + owner.length + group.length;
  return Object.entries(metadata).reduce((sum, [key, value]) => sum + key.length + value.length + PAIR_COST, own);
}

export class WatchedDirectory {
  readonly #request: WatchRequest;
  readonly #user: GuestUser;
  readonly #path: string;

  constructor(request: WatchRequest, user: GuestUser) {
    this.#request = request;
    this.#user = user;
    this.#path = user.resolvePath(request.path);
  }

  async start(guest: Guest): Promise<Watch> {
    if (!this.#request.allowNetworkMounts && (await guest.files.isOnNetworkMount(this.#path))) {
      throw invalid(`${this.#path} is on a network mount, where changes can go unseen. Set allowNetworkMounts.`);
    }
    return guest.files.watch(this.#path, { recursive: this.#request.recursive });
  }

  async eventOf(guest: Guest, { name, type }: FileChange): Promise<FilesystemEvent> {
    const event = { name, type: TYPES[type] };
    if (!this.#request.includeEntry || type === "remove" || type === "rename") return event;
    try {
      const entry = await guest.files.stat(posix.join(this.#path, name), { attributePrefix: METADATA_PREFIX });
      return { ...event, entry: entryInfoOf(entry, this.#user) };
    } catch (error) {
      if (hasCode(error, "GUEST_CLOSED", "GUEST_PROTOCOL")) throw error;
      return event;
    }
  }
}

class PolledWatcher implements Disposable {
  readonly #directory: WatchedDirectory;
  #armed: { guest: Guest; watch: Promise<Watch> } | undefined;
  #events: FilesystemEvent[] = [];
  #characters = 0;
  #failure: unknown;

  constructor(directory: WatchedDirectory) {
    this.#directory = directory;
  }

  /** A watch ends with the connection that made it, so after a pause it is made anew. */
  arm(guest: Guest): Promise<Watch> {
    if (this.#armed?.guest === guest) return this.#armed.watch;
    const watch = this.#directory.start(guest);
    this.#armed = { guest, watch };
    this.#collect(guest, watch).catch((error) => {
      if (!hasCode(error, "GUEST_CLOSED", "GUEST_PROTOCOL")) this.#failure = error;
    });
    return watch;
  }

  drain(): FilesystemEvent[] {
    if (this.#failure && this.#events.length === 0) throw this.#failure;
    this.#characters = 0;
    return this.#events.splice(0);
  }

  [Symbol.dispose](): void {
    this.#armed?.watch.then(
      (watch) => watch[Symbol.dispose](),
      () => {},
    );
  }

  async #collect(guest: Guest, watch: Promise<Watch>): Promise<void> {
    for await (const change of await watch) {
      const event = await this.#directory.eventOf(guest, change);
      const last = this.#events.at(-1);
      if (last && last.name === event.name && last.type === event.type) {
        this.#events.pop();
        this.#characters -= charactersOf(last);
      }
      this.#characters += charactersOf(event);
      if (this.#events.push(event) > QUEUED_EVENTS_MAX || this.#characters > QUEUED_CHARACTERS_MAX) {
        throw new ConnectError(
          "The watcher had more events than it can hold. Poll a new one more often.",
          Code.OutOfRange,
        );
      }
    }
  }
}

export class PolledWatchers implements Disposable {
  readonly #bySandbox = new Map<string, { watchers: Map<string, PolledWatcher>; ranAt: number }>();
  readonly #sweeper: NodeJS.Timeout;

  constructor(sandboxes: SandboxDirectory) {
    this.#sweeper = setInterval(() => {
      for (const [id, entry] of this.#bySandbox) {
        const { state, pause } = sandboxes.find(id) ?? {};
        if (state === "running" || pause?.shelved) entry.ranAt = Date.now();
        if (!state || Date.now() - entry.ranAt > PAUSED_WATCHER_MS) this.#bySandbox.delete(id);
      }
    }, SWEEP_MS).unref();
  }

  /** Comes before each request, so that a watcher sees whatever a client does after a resume. */
  async rearm(sandboxId: string, guest: Guest): Promise<void> {
    const entry = this.#bySandbox.get(sandboxId);
    if (entry) await Promise.allSettled(entry.watchers.values().map((watcher) => watcher.arm(guest)));
  }

  async create(sandboxId: string, guest: Guest, directory: WatchedDirectory): Promise<string> {
    const entry = this.#bySandbox.get(sandboxId) ?? { watchers: new Map(), ranAt: Date.now() };
    if (entry.watchers.size >= WATCHERS_MAX) {
      throw new ConnectError(`A sandbox may have ${WATCHERS_MAX} watchers. Stop some.`, Code.OutOfRange);
    }
    const [id, watcher] = [randomUUID(), new PolledWatcher(directory)];
    entry.watchers.set(id, watcher);
    this.#bySandbox.set(sandboxId, entry);
    try {
      await watcher.arm(guest);
      return id;
    } catch (error) {
      this.remove(sandboxId, id);
      throw error;
    }
  }

  drain(sandboxId: string, id: string): FilesystemEvent[] {
    return this.#find(sandboxId, id).drain();
  }

  remove(sandboxId: string, id: string): void {
    this.#find(sandboxId, id)[Symbol.dispose]();
    const watchers = this.#bySandbox.get(sandboxId)?.watchers;
    watchers?.delete(id);
    if (watchers?.size === 0) this.#bySandbox.delete(sandboxId);
  }

  [Symbol.dispose](): void {
    clearInterval(this.#sweeper);
    for (const { watchers } of this.#bySandbox.values())
      for (const watcher of watchers.values()) watcher[Symbol.dispose]();
    this.#bySandbox.clear();
  }

  #find(sandboxId: string, id: string): PolledWatcher {
    const watcher = this.#bySandbox.get(sandboxId)?.watchers.get(id);
    if (!watcher)
      throw new ConnectError(`There is no watcher '${id}'. A restart of the server ends them.`, Code.NotFound);
    return watcher;
  }
}
