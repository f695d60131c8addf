// A data analysis: upload a table, sum it up with pandas, and get a plot back. Usage: data-analysis.ts [PLOT.png]
import { writeFile } from "node:fs/promises";
import { type Result, Sandbox } from "@e2b/code-interpreter";

const SALES = "month,region,units\n1,north,12\n1,south,7\n2,north,15\n2,south,11\n3,north,14\n3,south,19\n";
const plotPath = process.argv[2] ?? "plot.png";

const sandbox = await Sandbox.create();
async function resultOf(code: string): Promise<Result> {
  const { results, error } = await sandbox.runCode(code);
  if (error) throw new Error(error.traceback);
  return results[0];
}
try {
  await sandbox.files.write("sales.csv", SALES);
  const totals = await resultOf(`
import pandas as pd
sales = pd.read_csv("sales.csv")
sales.groupby("region", as_index=False)["units"].sum()`);
  console.log(JSON.stringify(totals.data));

  // Variables last from one call to the next.
  const { png } = await resultOf(`sales.pivot(index="month", columns="region", values="units").plot.bar();`);
  if (!png) throw new Error("The code made no plot.");
  await writeFile(plotPath, png, "base64");
  console.log(`Wrote ${plotPath}`);
} finally {
  await sandbox.kill();
}
