import { existsSync, globSync, readFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { expect, test } from "vitest";

const root = join(import.meta.dirname, "..");
const pages = globSync(["README.md", "{docs,examples}/*.md", "packages/*/README.md"], { cwd: root });
const proseOf = (path: string) => readFileSync(join(root, path), "utf8").replace(/^```.*?^```/gms, "");

const anchorsOf = (path: string) =>
  Array.from(proseOf(path).matchAll(/^#+ (.+)$/gm), ([, title]) =>
    title
      .toLowerCase()
      .replace(/[^\w -]/g, "")
      .replaceAll(" ", "-"),
  );

const linksOf = (page: string) =>
  Array.from(proseOf(page).matchAll(/\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)/g), ([, file, anchor]) => ({
    path: file ? relative(root, join(root, dirname(page), file)) : page,
    anchor,
  }));

test("every link in the manual leads to a page and a heading", () => {
  const isBroken = ({ path, anchor }: ReturnType<typeof linksOf>[number]) =>
    !existsSync(join(root, path)) || (anchor !== undefined && !anchorsOf(path).includes(anchor));
  expect(
    pages.flatMap((page) =>
      linksOf(page)
        .filter(isBroken)
        .map((link) => ({ page, ...link })),
    ),
  ).toEqual([]);
});

test("the README links to every page", () => {
  expect(linksOf("README.md").map(({ path }) => path)).toEqual(
    expect.arrayContaining(pages.filter((page) => page.startsWith("docs/"))),
  );
});
