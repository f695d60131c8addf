import { mkdtempDisposable, readdir } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { quantile, type Row } from "./row.ts";

interface Result {
  id: string;
  unit: string;
  value: number;
  baseline: number;
  ratio: number;
}

async function loadRows(): Promise<Row[]> {
  const directory = join(import.meta.dirname, "rows");
  const rows: Row[] = [];
  for (const file of (await readdir(directory)).sort()) {
    const module: { rows: Row[] } = await import(join(directory, file));
    rows.push(...module.rows);
  }
  return rows;
}

const rounded = (figure: number): number => Number(figure.toPrecision(4));

async function measure(row: Row, small: boolean): Promise<Result> {
  await using directory = await mkdtempDisposable(join(tmpdir(), "varve-bench-"));
  await using cleanup = new AsyncDisposableStack();
  const note = (text: string): void => console.error(`${row.id}: ${text}`);
  const contest = await row.prepare({ small, directory: directory.path, cleanup, note });
  const samples = { value: [] as number[], baseline: [] as number[] };
  for (let round = 0; round < (small ? 1 : row.rounds); round++) {
    // Taking turns to go first keeps one side from always inheriting the other's caches.
    const order = round % 2 === 0 ? (["value", "baseline"] as const) : (["baseline", "value"] as const);
    for (const side of order) samples[side].push(await contest[side]());
  }
  const value = quantile(samples.value, 0.5);
  const baseline = quantile(samples.baseline, 0.5);
  const p99 = quantile(samples.value, 0.99);
  note(`p50 ${rounded(value)}, p99 ${rounded(p99)} ${row.unit} over ${samples.value.length} rounds`);
  return { id: row.id, unit: row.unit, value, baseline, ratio: value / baseline };
}

const { values: flags, positionals: names } = parseArgs({
  allowPositionals: true,
  options: { json: { type: "boolean" }, small: { type: "boolean" }, list: { type: "boolean" } },
});
const rows = await loadRows();
const ids = rows.map((row) => row.id);
const unknown = names.filter((name) => !ids.includes(name));
if (unknown.length > 0) {
  console.error(`No benchmark is named ${unknown.join(", ")}. Choose from: ${ids.join(", ")}.`);
  process.exitCode = 2;
} else if (flags.list) {
  console.log(ids.join("\n"));
} else {
  const results: Result[] = [];
  for (const row of rows) {
    if (names.length === 0 || names.includes(row.id)) results.push(await measure(row, flags.small ?? false));
  }
  if (flags.json) console.log(JSON.stringify(results, null, 2));
  else {
    console.table(
      results.map((r) => ({ ...r, value: rounded(r.value), baseline: rounded(r.baseline), ratio: rounded(r.ratio) })),
    );
  }
}
