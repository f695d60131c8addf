import { expect } from "vitest";
import { run } from "./run.ts";

/** Where a process that was given `--metrics-port 0` says that its probes are, since its latest start. */
export function probesOf({ log }: { readonly log: string }): string {
  const url = [...log.matchAll(/Metrics are at (http:[^"]+)\/metrics/g)].at(-1)?.[1];
  if (!url) throw new Error(`It names no metrics port:\n${log}`);
  return url;
}

export class Scrape {
  readonly text: string;

  constructor(text: string) {
    this.text = text;
  }

  static async of(source: { readonly log: string }): Promise<Scrape> {
    return new Scrape(await (await fetch(`${probesOf(source)}/metrics`)).text());
  }

  /** Of the metrics, whether or not they have samples. */
  get names(): string[] {
    return [...this.text.matchAll(/^# TYPE (\w+)/gm)].map(([, name]) => name);
  }

  /** The sum of the series that have these labels. It fails if there is none. */
  sum(name: string, labels: Record<string, string> = {}): number {
    const pairs = Object.entries(labels).map(([label, value]) => `${label}="${value}"`);
    const lines = this.text
      .split("\n")
      .filter((line) => line.split(/[{ ]/)[0] === name && pairs.every((pair) => line.includes(pair)));
    if (lines.length === 0) throw new Error(`There is no ${name}{${pairs}}.`);
    return lines.reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);
  }

  async lint(): Promise<void> {
    expect(this.names).toContain("varve_build_info");
    expect(await run("promtool", ["check", "metrics"], { input: this.text })).toMatchObject({ status: 0, stderr: "" });
  }
}

/** A process's log as its objects. It fails if a line is not JSON. */
export const linesOf = ({ log }: { readonly log: string }): Record<string, unknown>[] =>
  log
    .split("\n")
    .slice(0, -1)
    .map((line) => JSON.parse(line));
