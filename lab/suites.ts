import { globSync } from "node:fs";
import { CHECKOUT } from "./root.ts";

export function allSuites(): string[] {
  return globSync("{packages/*/test,test}/**/*.lab.test.ts", { cwd: CHECKOUT }).sort();
}

export function startsVms(suite: string): boolean {
  return suite.endsWith(".kvm.lab.test.ts");
}
