import { mkdtempDisposableSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { Database } from "../src/store/database.ts";
import { type SandboxQuery, type SandboxRecord, SandboxRecords } from "../src/store/sandbox-records.ts";

const maybe = <T>(value: fc.Arbitrary<T>) => fc.option(value, { nil: undefined, freq: 2 });
const team = fc.constantFrom("red", "blue");
const template = fc.constantFrom("one", "two", "three");
const metadata = fc.dictionary(fc.constantFrom("a", "b", "team"), fc.constantFrom("", "red"));
const time = fc.nat(20);

const record = fc.record({
  id: fc.stringMatching(/^[ab][a-z0-9]{4}$/),
  startedAt: time,
  endsAt: time,
  settings: fc.record({ team, templateId: template, templateName: template, metadata }),
  standing: fc.record({ state: fc.constantFrom("running", "paused", "lost") }),
}) as fc.Arbitrary<SandboxRecord>;

const query: fc.Arbitrary<SandboxQuery> = fc.record({
  team: maybe(team),
  template: maybe(template),
  metadata: maybe(metadata),
  state: maybe(fc.constantFrom("running", "paused")),
  idPrefix: maybe(fc.constantFrom("a", "b")),
  startedAfter: maybe(time),
  order: maybe(fc.constantFrom("asc", "desc")),
});

const matches = ({ id, startedAt, settings, standing }: SandboxRecord, query: SandboxQuery): boolean =>
  (query.state ? standing.state === query.state : standing.state !== "lost") &&
  settings.team === (query.team ?? settings.team) &&
  (!query.template || [settings.templateId, settings.templateName].includes(query.template)) &&
  Object.entries(query.metadata ?? {}).every(([key, value]) => settings.metadata[key] === value) &&
  id.startsWith(query.idPrefix ?? "") &&
  startedAt >= (query.startedAfter ?? 0);

test("the pages of any filter hold its matches, each once and in order", async () => {
  using directory = mkdtempDisposableSync(join(tmpdir(), "varve-records-"));
  using database = new Database(join(directory.path, "records.sqlite"));
  const records = new SandboxRecords(database);
  const [all] = await fc.sample(fc.uniqueArray(record, { selector: ({ id }) => id, minLength: 200, maxLength: 200 }), {
    seed: 1,
    numRuns: 1,
  });
  for (const one of all) records.insert(one);
  for (const { id } of all.splice(0, 20)) records.delete(id);
  all.sort((a, b) => a.startedAt - b.startedAt || (a.id < b.id ? -1 : 1));

  const property = fc.property(query, (query) => {
    const expected = all.filter((one) => matches(one, query)).map(({ id }) => id);
    const found: SandboxRecord[] = [];
    for (let more = true; more; ) {
      const page = records.list({ ...query, after: found.at(-1), limit: 7 });
      found.push(...page);
      more = page.length === 7;
    }
    expect(found.map(({ id }) => id)).toEqual(query.order === "asc" ? expected : expected.toReversed());
    expect(records.count(query)).toBe(expected.length);
  });
  await fc.assert(property, { seed: 1, numRuns: 300 });
});
