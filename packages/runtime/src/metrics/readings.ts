import { Counter, Gauge, type Registry } from "prom-client";

/** One number, or one for each value of the metric's label. */
type Values = number | Readonly<Record<string, number>> | undefined;

export interface Reading<Source> {
  /** One that ends in `_total` is a counter. */
  readonly name: string;
  readonly help: string;
  readonly label?: string;
  value(source: Source): Values;
}

/**
 * Registers metrics that are kept elsewhere and only read at a scrape, all from one call of `read`. While that gives
 * nothing they have no samples, since a false zero would look like a counter's reset.
 */
export function addReadings<Source>(
  registry: Registry,
  read: () => Promise<Source | undefined> | Source,
  readings: readonly Reading<Source>[],
): void {
  let current: Promise<Source | undefined> | undefined;
  const shared = (): Promise<Source | undefined> => {
    current ??= Promise.try(read).finally(() => {
      current = undefined;
    });
    return current;
  };
  for (const { name, help, label, value } of readings) {
    const options = { name, help, labelNames: label ? [label] : [], registers: [registry], collect };
    const metric = name.endsWith("_total") ? new Counter(options) : new Gauge(options);
    async function collect(): Promise<void> {
      const source = await shared();
      const values = source === undefined ? undefined : value(source);
      metric.reset();
      if (values === undefined) metric.remove({});
      else if (typeof values === "number") metric.inc(values);
      else for (const [key, amount] of Object.entries(values)) metric.inc({ [label ?? ""]: key }, amount);
    }
  }
}
