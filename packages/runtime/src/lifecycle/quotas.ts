import { RuntimeError } from "../errors.ts";

/** Limits on a team's running sandboxes. Those that their owners paused do not count. */
export interface Quota {
  readonly sandboxes?: number;
  readonly cpuCount?: number;
  readonly memoryMiB?: number;
}

type Use = { -readonly [Key in keyof Quota]-?: number };

interface Shape {
  readonly cpuCount: number;
  readonly memoryMiB: number;
}

const UNITS = { sandboxes: "running sandboxes", cpuCount: "CPUs", memoryMiB: "MiB of memory" } as const;
const KEYS = ["sandboxes", "cpuCount", "memoryMiB"] as const;

/** Counts what each team has running or starting. */
export class Quotas {
  quotaOf: (team: string) => Quota | undefined = () => undefined;
  /** Called when a share is given back, or comes with a sandbox from another node. */
  onChange: (team: string) => void = () => {};
  readonly #uses = new Map<string, Use>();

  get uses(): ReadonlyMap<string, Required<Quota>> {
    return this.#uses;
  }

  /** Fails with `QUOTA_EXCEEDED`. `elsewhere` is what the team uses on other nodes. */
  take(team: string, shape: Shape, elsewhere: Quota = {}): Disposable {
    const [quota, use, wanted] = [this.quotaOf(team), this.#uses.get(team), { ...shape, sandboxes: 1 }];
    for (const key of KEYS) {
      const limit = quota?.[key] ?? Number.POSITIVE_INFINITY;
      const used = (use?.[key] ?? 0) + (elsewhere[key] ?? 0);
      if (used + wanted[key] <= limit) continue;
      throw new RuntimeError(
        "QUOTA_EXCEEDED",
        `The team "${team}" may have ${limit} ${UNITS[key]}. It has ${used}, and this needs ${wanted[key]} more. Pause or kill a sandbox, or ask an admin to raise the quota.`,
      );
    }
    return this.count(team, shape);
  }

  /** Counts a sandbox whatever the quota, as one that runs already. */
  count(team: string, shape: Shape): Disposable {
    const change = (sign: number): void => {
      const use = this.#uses.get(team) ?? { sandboxes: 0, cpuCount: 0, memoryMiB: 0 };
      for (const key of KEYS) use[key] += sign * (key === "sandboxes" ? 1 : shape[key]);
      if (use.sandboxes > 0) this.#uses.set(team, use);
      else this.#uses.delete(team);
    };
    change(1);
    const share = new DisposableStack();
    share.defer(() => this.onChange(team));
    share.defer(() => change(-1));
    return share;
  }
}
