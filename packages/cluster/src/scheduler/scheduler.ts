import type { Binding, Needs } from "../records.ts";
import type { Placer } from "./placement.ts";

export interface KnownNode {
  readonly id: string;
  readonly name: string;
  /** None if it went silent before this scheduler started. */
  readonly url?: string;
  readonly alive: boolean;
  readonly draining: boolean;
  /** It was given up for dead, and another node is taking over its sandboxes. */
  readonly fenced: boolean;
}

/** Whether the error's code says that no node will do, which any other scheduler would say too. */
export const isRefusal = (code: unknown): code is "NODE_FULL" | "SNAPSHOT_INCOMPATIBLE" =>
  code === "NODE_FULL" || code === "SNAPSHOT_INCOMPATIBLE";

export interface Scheduler extends AsyncDisposable {
  /** Fails with `NODE_FULL` or `SNAPSHOT_INCOMPATIBLE` if no node will do. */
  schedule(
    needs: Needs,
    options: { readonly exclude: readonly string[] },
  ): Promise<{ readonly id: string; readonly url: string }>;
  lookUp(id: string): Promise<Binding | undefined>;
  /** Also those that are silent, for as long as they may have sandboxes. */
  listNodes(): Promise<KnownNode[]>;
}

/** Finds nodes, and keeps a `Placer` told of them. */
export interface Discovery extends AsyncDisposable, Pick<Scheduler, "lookUp"> {
  /** Fails if it has never been able to look. */
  nodes(): Promise<KnownNode[]>;
  /** Resolves once it has looked, and fails if that takes long. */
  ready(): Promise<void>;
}

export function localScheduler(placer: Placer, discovery: Discovery): Scheduler {
  return {
    async schedule(needs, { exclude }) {
      await discovery.ready();
      const { id, url } = placer.place(needs, exclude);
      return { id, url };
    },
    lookUp: (id) => discovery.lookUp(id),
    listNodes: () => discovery.nodes(),
    [Symbol.asyncDispose]: async () => discovery[Symbol.asyncDispose](),
  };
}
