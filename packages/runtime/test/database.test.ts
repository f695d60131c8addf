import { mkdtempDisposableSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { expect, test } from "vitest";
import { Database } from "../src/store/database.ts";
import { MIGRATIONS } from "../src/store/schema.ts";

const scratch = () => mkdtempDisposableSync(join(tmpdir(), "varve-records-"));

test("records are private, last through a reopening, and keep nothing of a failed transaction", () => {
  using directory = scratch();
  const path = join(directory.path, "records");
  {
    using database = new Database(path);
    database.setMeta("kept", "yes");
    const failing = () =>
      database.transaction(() => {
        database.setMeta("kept", "no");
        database.run("insert into refs values ('owner', 'no such blob', 0)");
      });
    expect(failing).toThrow(/FOREIGN KEY/);
    expect([path, `${path}-wal`].map((file) => statSync(file).mode & 0o777)).toEqual([0o600, 0o600]);
  }
  using database = new Database(path);
  expect(database.meta("kept")).toBe("yes");
});

test.each(MIGRATIONS.slice(1).map((_, index) => index + 1))(
  "records of format %i are migrated, with what they held",
  (version) => {
    using directory = scratch();
    const path = join(directory.path, "records");
    {
      using earlier = new DatabaseSync(path);
      earlier.exec(`${MIGRATIONS.slice(0, version).join(";")}; pragma user_version = ${version}`);
      earlier.exec("insert into blobs (id, kind, digest, used_at) values ('kept', 'disk', 'sha256:00', 1)");
    }
    using database = new Database(path);
    expect(database.get("pragma user_version")).toEqual({ user_version: MIGRATIONS.length });
    expect(database.all("select id, digest, chunks from blobs")).toEqual([
      { id: "kept", digest: "sha256:00", chunks: null },
    ]);
  },
);

test("records from a later release, and damaged ones, are refused with the mend", () => {
  using directory = scratch();
  const path = join(directory.path, "records");
  {
    using later = new DatabaseSync(path);
    later.exec("pragma user_version = 99");
  }
  expect(() => new Database(path)).toThrow(/format 99, from a later release/);
  writeFileSync(path, "x".repeat(8192));
  expect(() => new Database(path)).toThrow(/not a database.*backup/);
});
