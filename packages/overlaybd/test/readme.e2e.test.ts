import { execFileSync } from "node:child_process";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { scratch } from "./support.ts";

const ROOT = join(import.meta.dirname, "../../..");
const OURS = ["native", "overlaybd"].map((name) => join(ROOT, "packages", name));

test("the README's example runs and type-checks from the packed tarballs, outside the checkout", {
  timeout: 300_000,
}, () => {
  const path = scratch();
  const { NODE_OPTIONS: _, ...inherited } = process.env;
  const env = Object.fromEntries(Object.entries(inherited).filter(([name]) => !name.startsWith("npm_")));
  const run = (...[program, ...args]: string[]): string =>
    execFileSync(program, args, { cwd: path(), env, encoding: "utf8", stdio: "pipe" });

  // Packing rewrites dist/, which another test may be packing.
  run("flock", join(OURS[0], "package.json"), "npm", "pack", ...OURS);
  // The other dependencies are packed from the checkout too, so that no registry is asked.
  const dependencies = OURS.flatMap((directory) =>
    Object.keys(JSON.parse(readFileSync(join(directory, "package.json"), "utf8")).dependencies),
  );
  for (const name of dependencies.filter((dependency) => !dependency.startsWith("@varve/"))) {
    run("tar", "-czf", `${name.replace("/", "-")}.tgz`, "-C", join(ROOT, "node_modules"), name);
  }
  writeFileSync(path("package.json"), '{ "type": "module" }');
  run(
    "npm",
    "install",
    "--offline",
    "--no-audit",
    "--cache",
    path("cache"),
    ...readdirSync(path())
      .filter((name) => name.endsWith(".tgz"))
      .map((name) => `./${name}`),
  );

  const readme = readFileSync(path("node_modules/@varve/overlaybd/README.md"), "utf8");
  const [, example] = /```js\n(.*?)```/s.exec(readme) ?? [];
  writeFileSync(path("example.js"), example);
  expect(run(process.execPath, "example.js")).toBe("from the base before the snapshot\n");

  const types = ["--types", "node", "--typeRoots", join(ROOT, "node_modules/@types")];
  const checks = ["--noEmit", "--allowJs", "--checkJs", "--strict", "--noImplicitAny", "false"];
  expect(run("tsc", ...checks, ...types, "--target", "esnext", "--module", "nodenext", "example.js")).toBe("");
});
