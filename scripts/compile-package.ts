// Compiles the package in the working directory to dist/. Node runs no TypeScript from node_modules.
// A library gets its types too, unless --no-types is given.
import { execFileSync } from "node:child_process";
import { mkdtempDisposableSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";

const root = resolve(import.meta.dirname, "..");
const declaration =
  "exports" in JSON.parse(readFileSync("package.json", "utf8")) && !process.argv.includes("--no-types");
// Inside the checkout, so that the compiler finds the workspace's type packages.
using scratch = mkdtempDisposableSync(join(root, "node_modules", ".compile-"));
const project = join(scratch.path, "tsconfig.json");
writeFileSync(
  project,
  JSON.stringify({
    extends: join(root, "tsconfig.base.json"),
    // `npm run typecheck` checks the types of all packages at once.
    compilerOptions: {
      rootDir: resolve("src"),
      outDir: resolve("dist"),
      declaration,
      // Only declarations depend on what a file imports.
      ...(!declaration && { noResolve: true, types: [] }),
      stripInternal: true,
      noCheck: true,
    },
    include: [resolve("src")],
  }),
);
rmSync("dist", { recursive: true, force: true });
execFileSync(process.execPath, [join(root, "node_modules/typescript/bin/tsc"), "--project", project], {
  stdio: ["ignore", 2, 2],
});
