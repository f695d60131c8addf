import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { keys, parseBindingKey } from "../src/repository/documents.ts";
import { chooseExpired } from "../src/repository/expiry.ts";
import type { Root } from "../src/repository/survey.ts";
import { runLength } from "../src/snapshots/chains.ts";
import { canonicalName } from "../src/store/names.ts";
import { inspectHostCpu } from "../src/vmm/host-cpu.ts";

describe("compaction", () => {
  function simulate(captures: number[]) {
    const chain: number[] = [];
    const result = { longest: 0, merges: 0, rewritten: 0 };
    for (const size of captures) {
      result.longest = Math.max(result.longest, chain.push(size));
      const run = chain.splice(chain.length - runLength(chain));
      if (run.length === 0) continue;
      chain.push(run.reduce((a, b) => a + b));
      result.merges++;
      result.rewritten += chain[chain.length - 1];
    }
    return result;
  }

  test("bounds any chain, merges rarely, and rewrites each byte only a few times", async () => {
    const sizes = fc.array(
      fc.nat(30).map((power) => 2 ** power),
      { minLength: 300, maxLength: 300 },
    );
    const property = fc.property(sizes, (captures) => {
      const { longest, merges, rewritten } = simulate(captures);
      expect(longest).toBe(12);
      expect(merges).toBeLessThanOrEqual(300 / 5);
      expect(rewritten).toBeLessThan(12 * captures.reduce((a, b) => a + b));
    });
    await fc.assert(property, { seed: 1 });
  });

  test("leaves one large layer alone under many small ones", () => {
    expect(simulate([1e9, ...Array(300).fill(1000)]).rewritten).toBeLessThan(1e7);
  });
});

describe("expiry", () => {
  const root = (key: string, kind: Root["kind"], usedAt: number, ...digests: string[]): Root => ({
    key,
    kind,
    usedAt,
    digests,
  });
  const roots = [
    root("base", "template", 0, "debian", "base"),
    root("debian", "image", 0, "debian"),
    root("old", "template", 10, "debian", "tool", "old"),
    root("tool", "image", 1, "tool"),
    root("new", "template", 90, "app", "new"),
    root("app", "image", 2, "app"),
    root("saved", "snapshot", 0, "kept", "saved"),
    root("kept", "image", 0, "kept"),
    root("stray", "image", 50, "stray"),
  ];
  const sizes = new Map(roots.map(({ key }) => [key, 100]));
  const expired = (policy: object) =>
    chooseExpired(roots, sizes, policy, ({ key }) => key === "base", 100).map(({ key }) => key);

  test("by default nothing goes", () => expect(expired({})).toEqual([]));
  test("an image is as fresh as its templates", () =>
    expect(expired({ unusedForMs: 40 })).toEqual(["old", "tool", "stray"]));
  test("only enough goes to meet a size", () => expect(expired({ totalBytes: 700 })).toEqual(["old", "tool"]));
  test("what base and snapshots stand on stays", () =>
    expect(expired({ totalBytes: 0 })).toEqual(["old", "tool", "stray", "new", "app"]));
});

test("a name has one spelling, and survives its key", () => {
  expect(["Base:default", "team/app:v1.2", "_a-b"].map(canonicalName)).toEqual(["base", "team/app:v1.2", "_a-b"]);
  expect(["", "..", "a/b/c", "a:", "-a", "a:.b", "a b", "a+b", "a\n", "a".repeat(201)].filter(canonicalName)).toEqual(
    [],
  );
  const binding = { name: "team/app:v1.2", boundAt: 5, snapshotId: "abc" };
  expect(parseBindingKey(keys.binding(binding))).toEqual(binding);
});

test("KVM is chosen by the CPU's flags, and its device is not even looked for without them", () => {
  const cpuinfo = (flags: string) => `flags\t\t: fpu ${flags}\nbugs\t\t: vmx\nbogomips\t: 4890.82\n`;
  const forbidden = () => expect.unreachable();
  expect(inspectHostCpu(cpuinfo("svm_lock hypervisor"), forbidden)).toMatchObject({
    accelerator: "tcg",
    tscKHz: 2_445_410,
  });
  expect(inspectHostCpu(cpuinfo("svm"), () => true).accelerator).toBe("kvm");
  expect(inspectHostCpu(cpuinfo("vmx sse"), () => false)).toMatchObject({
    accelerator: "tcg",
    reason: expect.stringContaining("no /dev/kvm"),
  });
});
