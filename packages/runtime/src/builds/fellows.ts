// What servers need of each other to have one set of templates. A server that is alone has none of it.
import type { BuildInfo } from "./records.ts";

export interface LockOptions {
  readonly signal: AbortSignal;
  /** Called once, if another server has the lock. */
  readonly onWait?: () => void;
  /** It waits out a short outage from the start, as for work that would be costly to repeat. */
  readonly patient?: boolean;
}

/** A server's view of the others. Calls fail with `CLUSTER_UNAVAILABLE`. */
export interface Fellows {
  /** The same on every server. It signs the addresses of uploads. */
  readonly secret: Uint8Array;
  /** Ends with its holder's death. It saves work and guards nothing: the repository is safe if two do the same. */
  lock(name: string, options: LockOptions): Promise<AsyncDisposable>;
  /** Writes a build's record if it now has the status `from`, or with `undefined` is new. Gives whether it did. */
  write(build: BuildInfo, from: BuildInfo["status"] | undefined): Promise<boolean>;
  remove(ids: readonly string[]): Promise<void>;
  /** Says that templates or their names have changed in the repository. */
  announce(): Promise<void>;
  /** Resolves when every earlier write and announcement has been heard here, or soon if that cannot be known. */
  catchUp(): Promise<void>;
  isGone(serverId: string): Promise<boolean>;
}

/** What a server is told of the others' doings, and of its own. */
export interface FellowListener {
  /** Without `build`, its record was removed. */
  onBuild(id: string, build: BuildInfo | undefined): void;
  /** Once, after `onBuild` for each record that there was at the start. */
  onListed(ids: ReadonlySet<string>): void;
  onAnnouncement(): void;
}
