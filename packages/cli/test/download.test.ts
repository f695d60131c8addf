import { NodeKind } from "@varve/e2b-api/envd-client";
import { expect, test } from "vitest";
import { checkTree } from "../src/guest/download.ts";

const { DIRECTORY, FILE, SYMLINK } = NodeKind;
const tree = (paths: string[], kinds: number[]) => paths.map((path, index) => ({ path, kind: kinds[index] }));

test("a tree with its parents first is accepted", () => {
  expect(() => checkTree(tree(["", "a", "a/..b", "c"], [DIRECTORY, DIRECTORY, FILE, SYMLINK]))).not.toThrow();
});

test.each([
  ["above the root", ["", ".."], [DIRECTORY, DIRECTORY]],
  ["at an absolute path", ["", "/etc"], [DIRECTORY, FILE]],
  ["through a link", ["", "a", "a/b"], [DIRECTORY, SYMLINK, FILE]],
  ["through a root that is a link", ["", "a"], [SYMLINK, FILE]],
  ["twice", ["", "a", "a"], [DIRECTORY, SYMLINK, DIRECTORY]],
  ["twice, spelled differently", ["", "a", "./a"], [DIRECTORY, SYMLINK, DIRECTORY]],
  ["with no root", ["../a"], [FILE]],
])("a sandbox cannot name a file %s", (_name, paths, kinds) => {
  expect(() => checkTree(tree(paths, kinds))).toThrow("Nothing was downloaded");
});
