// Compiles the package in the working directory to dist/. Node runs no TypeScript from node_modules.
import { execFileSync } from "node:child_process";
import { mkdtempDisposableSync, rmSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";

const root = resolve(import.meta.dirname, "..");
// Inside the checkout, so that the compiler finds the workspace's type packages.
using scratch = mkdtempDisposableSync(join(root, ".varve", "compile-"));
const project = join(scratch.path, "tsconfig.json");
writeFileSync(
  project,
  JSON.stringify({
    extends: join(root, "tsconfig.base.json"),
    compilerOptions: { rootDir: resolve("src"), outDir: resolve("dist"), declaration: true },
    include: [resolve("src")],
  }),
);
rmSync("dist", { recursive: true, force: true });
execFileSync("tsc", ["--project", project], { stdio: ["ignore", 2, 2] });
