import { relative } from "node:path";
import { BaseSequencer, type TestSpecification } from "vitest/node";

/** The files that take a minute or so, longest first. */
const LONGEST = [
  "test/failures.cluster.test.ts",
  "packages/kube/test/controller.kube.test.ts",
  "test/ownership.cluster.test.ts",
  "test/install.e2e.test.ts",
  "test/bench.e2e.test.ts",
  "test/templates.e2e.test.ts",
  "test/repository.e2e.test.ts",
  "test/lifecycle.e2e.test.ts",
  "soak/soak.e2e.test.ts",
  "test/volumes.e2e.test.ts",
  "test/serve.e2e.test.ts",
  "test/interpreter.e2e.test.ts",
];

/** Vitest goes by the times of an earlier run, which a fresh checkout lacks. A long file that starts last idles a core. */
export class LongestFirst extends BaseSequencer {
  override async sort(files: TestSpecification[]): Promise<TestSpecification[]> {
    const rank = ({ moduleId, project }: TestSpecification): number => {
      const index = LONGEST.indexOf(relative(this.ctx.config.root, moduleId));
      return index >= 0 ? index : LONGEST.length + Number(project.name === "unit");
    };
    return (await super.sort(files)).toSorted((a, b) => rank(a) - rank(b));
  }
}
