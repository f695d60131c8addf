import * as fc from "fast-check";
import { expect, test } from "vitest";
import { checkNothingCovered, innerOf, planMounts, wantedMounts } from "../src/claim-volumes/plan.ts";
import type { Mount } from "../src/varve/volumes.ts";

const template = { mounts: [{ mountPath: "/data", volume: "empty", readOnly: true }, { mountPath: "/spare" }] };
const claimAt = (mountPath: string) => ({ mounts: [{ mountPath, volume: "mine" }] });
const summary = (mounts: readonly Mount[]): string[] => mounts.map(({ name, path }) => `${name}:${path}`);

test("a claim swaps a template's volume, fills a path that is kept for it, or adds one", () => {
  expect(summary(wantedMounts(template, undefined))).toEqual(["empty:/data"]);
  expect(wantedMounts(template, claimAt("/data"))).toEqual([{ name: "mine", path: "/data" }]);
  expect(summary(wantedMounts(template, claimAt("/spare")))).toEqual(["empty:/data", "mine:/spare"]);
  expect(summary(wantedMounts(template, claimAt("/new")))).toEqual(["empty:/data", "mine:/new"]);
});

test("a template's claimPolicy holds", () => {
  const fixed = { ...template, claimPolicy: "FixedPaths" } as const;
  expect(wantedMounts(fixed, claimAt("/spare"))).toHaveLength(2);
  expect(() => wantedMounts(fixed, claimAt("/data/inner"))).toThrow("may not mount at /data/inner");
  expect(() => wantedMounts({ ...template, claimPolicy: "Disallowed" }, claimAt("/data"))).toThrow("Disallowed");
});

test("what need not move stays, and a volume is mounted for writing first", () => {
  const [stays, reads] = [
    { name: "a", path: "/a" },
    { name: "b", path: "/b", readOnly: true },
  ];
  const writes = { name: "b", path: "/c/d" };
  expect(planMounts([stays, reads], [stays, reads, writes])).toEqual({ unmount: [reads], mount: [writes, reads] });
});

test("any plan reaches its goal, never takes away an outer mount first, and hides none", async () => {
  const mounts = fc.uniqueArray(
    fc.record({
      name: fc.constantFrom("x", "y", "z"),
      path: fc.constantFrom("/a", "/a/b", "/a/b/c", "/ab", "/d"),
      readOnly: fc.boolean(),
    }),
    { selector: ({ path }) => path },
  );
  const property = fc.property(mounts, mounts, (present, wanted) => {
    const state = new Map<string, Mount>(present.map((one) => [one.path, one]));
    const below = ({ path }: Mount): string[] =>
      [...state.keys()].filter((other) => `${other}/`.startsWith(`${path}/`));
    const plan = planMounts(present, wanted);
    for (const one of plan.unmount) {
      expect(below(one)).toEqual([one.path]);
      state.delete(one.path);
    }
    for (const one of plan.mount) {
      expect(below(one)).toEqual([]);
      state.set(one.path, one);
    }
    expect(new Set(state.values())).toEqual(new Set(wanted));
    expect(planMounts([...state.values()], wanted)).toEqual({ unmount: [], mount: [] });
  });
  await fc.assert(property, { seed: 1, numRuns: 500 });
});

test("a volume may lie beside or inside the container's own mounts, but not over one", () => {
  const check = (path: string) => () => checkNothingCovered([{ name: "v", path }], ["/work/.creds/"]);
  for (const path of ["/work", "/work/.creds"]) expect(check(path)).toThrow(/would cover .*\.creds/);
  for (const path of ["/wor", "/work/.creds2", "/work/.creds/more"]) expect(check(path)).not.toThrow();
  expect(() => checkNothingCovered([{ name: "v", path: "/a/b" }], ["/a//./b/c"])).toThrow("would cover");
});

test("inner mounts are cleared from the deepest up", () => {
  const mounts = ["/a", "/a/b", "/ab", "/a/b/c"].map((path) => ({ name: "v", path }));
  expect(innerOf(mounts).map(({ path }) => path)).toEqual(["/a/b/c", "/a/b"]);
});
