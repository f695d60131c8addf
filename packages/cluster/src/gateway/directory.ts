import type { Binding, Needs } from "../records.ts";

export interface KnownNode {
  readonly id: string;
  readonly name: string;
  readonly url?: string;
  readonly alive: boolean;
  readonly draining: boolean;
  readonly fenced: boolean;
}

export interface Scheduler {
  schedule(needs: Needs, options: { readonly exclude: readonly string[] }): Promise<{ readonly id: string }>;
  lookUp(id: string): Promise<Binding | undefined>;
  listNodes(): Promise<KnownNode[]>;
}
