/** What a benchmark is given. Whatever it adds to `cleanup` is undone once its row is measured. */
export interface BenchContext {
  /** CI only checks that a benchmark still runs, so it asks for the least work that reaches every line. */
  readonly small: boolean;
  /** An empty directory on a real disk. */
  readonly directory: string;
  readonly cleanup: AsyncDisposableStack;
  /** Tells the reader how the figure was made, on standard error. */
  note(text: string): void;
}

/** The two sides of a row. Each call is one round, and returns its figure in the row's unit. */
export interface Contest {
  value(): Promise<number> | number;
  baseline(): Promise<number> | number;
}

/** One row of the report. Every module in `rows/` exports its own as `rows`. */
export interface Row {
  readonly id: string;
  readonly unit: string;
  readonly rounds: number;
  prepare(context: BenchContext): Promise<Contest>;
}

export async function elapsedMs(work: () => Promise<unknown>): Promise<number> {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

export function quantile(samples: number[], fraction: number): number {
  const sorted = samples.toSorted((a, b) => a - b);
  const position = (sorted.length - 1) * fraction;
  const below = sorted[Math.floor(position)];
  return below + (sorted[Math.ceil(position)] - below) * (position % 1);
}
