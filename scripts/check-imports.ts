import { globSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { importFaults, type Manifest } from "./imports.ts";

process.chdir(join(import.meta.dirname, ".."));
const manifests = new Map<string, Manifest>(
  globSync("packages/*/package.json").map((path) => [path.split("/")[1], JSON.parse(readFileSync(path, "utf8"))]),
);
const files = globSync("packages/*/src/**/*.ts").map((path) => ({ path, text: readFileSync(path, "utf8") }));
const faults = importFaults(files, manifests);
console.log(faults.length > 0 ? faults.join("\n") : `The imports of ${files.length} files follow the packages' order.`);
process.exitCode = faults.length > 0 ? 1 : 0;
