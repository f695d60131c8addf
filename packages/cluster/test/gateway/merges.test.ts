import * as fc from "fast-check";
import { expect, test } from "vitest";
import { type Listed, mergePages, type Part } from "../../src/gateway/merges.ts";
import { matchRoute } from "../../src/gateway/routes.ts";

const keyOf = ({ startedAt, sandboxID }: Listed): string => `${Date.parse(startedAt)}-${sandboxID}`;
const sandboxAt = (time: number, index: number): Listed => ({
  sandboxID: `s${1000 + index}`,
  startedAt: new Date(1000 + time).toISOString(),
  endAt: "",
  state: "paused",
});

function pageOf(own: Listed[], after: string | undefined, limit: number, ascending: boolean): Part<Listed[]> {
  const sorted = own.toSorted((a, b) => (keyOf(a) < keyOf(b) === ascending ? -1 : 1));
  const rest = sorted.filter((one) => !after || (ascending ? keyOf(one) > after : keyOf(one) < after));
  return { body: rest.slice(0, limit), headers: { "x-next-token": rest.length > limit ? "more" : undefined } };
}

test("pages give each sandbox once and in order, while sandboxes move and two nodes list one", async () => {
  const owners = fc.array(fc.subarray([0, 1, 2], { minLength: 1, maxLength: 2 }), { minLength: 1, size: "large" });
  const times = fc.array(fc.nat(6), { maxLength: 30 });
  const property = fc.property(
    times,
    owners,
    fc.integer({ min: 1, max: 7 }),
    fc.boolean(),
    (times, owners, limit, ascending) => {
      const all = times.map(sandboxAt);
      const query = new URLSearchParams({ limit: `${limit}`, order: ascending ? "asc" : "desc" });
      const pages: Listed[][] = [];
      let token: string | undefined;
      do {
        const now: number[][] = all.map((_, index) => owners[(31 * pages.length + index) % owners.length]);
        const parts = [0, 1, 2].map((node) =>
          pageOf(
            all.filter((_, index) => now[index].includes(node)),
            token,
            limit,
            ascending,
          ),
        );
        const { body, headers } = mergePages(parts, query);
        pages.push(body);
        token = headers?.["x-next-token"];
      } while (token);
      expect(pages.flat()).toEqual(pageOf(all, undefined, Infinity, ascending).body);
      expect(pages).toHaveLength(Math.max(1, Math.ceil(all.length / limit)));
    },
  );
  await fc.assert(property, { seed: 1 });
});

test("of two nodes that list a sandbox, the one that runs it counts, and totals are summed", () => {
  const paused = sandboxAt(0, 0);
  const running = { ...paused, state: "running" };
  const parts = [paused, running, paused].map((one) => ({ body: [one], headers: { "x-total-running": "2" } }));
  expect(mergePages(parts, new URLSearchParams())).toEqual({ body: [running], headers: { "x-total-running": "6" } });
});

test.for([
  ["GET /sandboxes/metrics?sandbox_ids=a/b", "GET /sandboxes/metrics", {}],
  ["GET /sandboxes/%6detrics", "GET /sandboxes/metrics", {}],
  ["DELETE /sandboxes/metrics", "DELETE /sandboxes/{sandboxID}", { sandboxID: "metrics" }],
  ["GET /templates/aliases/tags", "GET /templates/aliases/{alias}", { alias: "tags" }],
  ["DELETE /templates/red%2Fweb", "DELETE /templates/{templateID}", { templateID: "red/web" }],
  ["GET /snapshots/%ff", "GET /snapshots/{snapshotID}", { snapshotID: "%ff" }],
] as const)("%s is %s", ([request, name, parameters]) => {
  const [method, url] = request.split(" ");
  expect(matchRoute(method, url)).toMatchObject({ name, parameters });
});
