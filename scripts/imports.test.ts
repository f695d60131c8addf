import { expect, test } from "vitest";
import { importFaults } from "./imports.ts";

const dependencies = { "@varve/native": "1", "@varve/overlaybd": "1", "@varve/runtime": "1", zod: "4" };
const manifests = new Map(
  ["native", "overlaybd", "runtime", "e2b-api"].map((name) => [name, { dependencies, exports: { ".": {} } }]),
);
const check = (name: string, text: string) => importFaults([{ path: `packages/${name}/src/a/b.ts`, text }], manifests);

test("imports that point the right way pass", () => {
  const text = `import { a } from "@varve/native";\nimport "node:fs";\nexport * from "../c.ts";\nimport { z } from "zod/v4";`;
  expect(check("overlaybd", text)).toEqual([]);
});

test.each([
  ["overlaybd", `import type {\n  A,\n} from "@varve/runtime";`, "points the wrong way"],
  ["overlaybd", `const a = await import("@varve/runtime");`, "points the wrong way"],
  ["runtime", `export { a } from "@varve/overlaybd/src/disk.ts";`, "is not a public export"],
  ["runtime", `import { a } from "../../../overlaybd/src/disk.ts";`, "reaches into another package"],
  ["e2b-api", `import { a } from "@varve/overlaybd";`, "goes around the runtime"],
  ["runtime", `import "left-pad";`, "is not among the package's dependencies"],
])("%s: %s %s", (name, text, fault) => {
  expect(check(name, text)).toEqual([expect.stringContaining(fault)]);
});

test("a new package must be given a place", () => {
  expect(importFaults([], new Map([["extra", {}]]))).toEqual(["packages/extra: has no place in the order"]);
});
