import { closeSync, existsSync, mkdirSync, openSync, readFileSync, statSync, truncateSync, writeSync } from "node:fs";
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { exportImage } from "../src/index.ts";
import { GIB, KIB, MIB, noise, scratch } from "./support/files.ts";
import { run } from "./support/programs.ts";
import { directory, type Entry, file, hardlink, symlink, tar } from "./support/tar.ts";
import {
  cannotMount,
  describeDirectory,
  describeDisk,
  describeImage,
  describeUnpacked,
  layoutOf,
  withMounted,
} from "./support/trees.ts";

const CAPABILITY = Buffer.from("0100000200a4c0ff000000000000000000000000", "hex").toString("latin1");
const ACL = Buffer.from(
  "0200000001000600ffffffff02000400e803000004000400ffffffff10000400ffffffff20000400ffffffff",
  "hex",
).toString("latin1");

async function expectSameAsUmoci(...layers: (Entry[] | Buffer)[]): Promise<string[]> {
  const layout = await layoutOf(...layers);
  const [ours, theirs] = await Promise.all([describeImage(`oci:${layout}`), describeUnpacked(`${layout}:test`)]);
  expect(ours).toEqual(theirs);
  return ours;
}

function paths(description: string[]): string[] {
  return description.filter((line) => line.startsWith("./")).map((line) => line.split(" ")[0].slice(2));
}

describe.skipIf(cannotMount())("a converted tree", () => {
  test("keeps every type of file, with its owner, mode, time and attributes", async () => {
    const attributes = { "SCHILY.xattr.user.bytes": "\xff\x00\n=", "SCHILY.xattr.trusted.long": "v".repeat(2000) };
    const tree = await expectSameAsUmoci([
      { ...directory("./", 0o751), pax: { uid: "5" } },
      directory("tmp/", 0o1777),
      { ...directory("shared", 0o2775), pax: { gid: "4000000000", ...attributes } },
      { ...file("sudo"), mode: 0o6755, pax: { uid: "3000000000", mtime: "1234567890.123456789" } },
      { ...file("ping"), pax: { "SCHILY.xattr.security.capability": CAPABILITY, ...attributes } },
      { ...file("acl"), pax: { "SCHILY.xattr.system.posix_acl_access": ACL } },
      { ...file("old"), pax: { mtime: "-1000.25" } },
      { ...file("future"), pax: { mtime: "5000000000" } },
      ...[0, 1, 4095, 4096, 4097, MIB, 3 * MIB + 1].map((size) => file(`size-${size}`, noise(size))),
      file(
        "holes",
        Buffer.concat([Buffer.alloc(8192), noise(10), Buffer.alloc(2 * MIB), noise(5000), Buffer.alloc(9000)]),
      ),
      ...[1, 59, 60, 4095].map((length) => symlink(`link-${length}`, "t".repeat(length))),
      { path: "null", type: "character", device: [1, 3], mode: 0o666 },
      { path: "disk", type: "block", device: [259, 70_000] },
      { path: "pipe", type: "fifo" },
      file(`no/parents/${"n".repeat(255)}/${"m".repeat(255)}`),
      file("caf\xe9 \xff\n"),
      file(`${"\xe9".repeat(200)}`),
      file("e\xcc\x81-\xc3\xa9"),
      hardlink("pipe-too", "pipe"),
      hardlink("link-too", "link-1"),
    ]);
    expect(tree.join("\n")).toMatch(/security\.capability=0x0100000200a4c0ff/);
    expect(tree.join("\n")).toMatch(/sudo f 6755 3000000000:0 1234567890.1234567890/);
  });

  test("carries out whiteouts, and only on lower layers", async () => {
    const lower = ["gone", "tree/a/b", "opaque/a", "opaque/sub/a", "late/a", "late/sub/a", "again/a", "kept"].map(
      (path) => file(path),
    );
    const tree = await expectSameAsUmoci(
      lower,
      [
        ".wh.gone",
        ".wh.tree",
        ".wh.never",
        "opaque/.wh..wh..opq",
        "opaque/b",
        "late/sub/b",
        "late/.wh..wh..opq",
        ".wh.again",
        "again/b",
        "new",
        ".wh.new",
      ].map((path) => file(path, "")),
    );
    expect(paths(tree)).toEqual([
      "again",
      "again/b",
      "kept",
      "late",
      "late/sub",
      "late/sub/b",
      "new",
      "opaque",
      "opaque/b",
    ]);
  });

  test("survives an opaque root, an empty layer and no layers at all", async () => {
    const tree = await expectSameAsUmoci([file("a/b")], [], [file(".wh..wh..opq", ""), file("c")], Buffer.alloc(0));
    expect(paths(tree)).toEqual(["c"]);
    expect(paths(await describeImage(`oci:${await layoutOf()}`))).toEqual([]);
  });

  test("keeps hard links within and across layers", async () => {
    const tree = await expectSameAsUmoci(
      [file("a"), hardlink("b", "a"), hardlink("c", "./b"), file("d/e"), hardlink("f", "d/e"), symlink("s", "d")],
      [hardlink("g", "/a"), file("b", "no longer shared"), file(".wh.c", ""), hardlink("h", "s/e")],
      [file(".wh.d", ""), hardlink("f", "g")],
    );
    expect(tree.find((line) => line.startsWith("./g "))).toMatch(/links 3 \.\/a/);
  });

  test("replaces each type with each other", async () => {
    const makers: ((path: string) => Entry[])[] = [
      (path) => [{ ...file(path, noise(9000)), pax: { "SCHILY.xattr.user.f": "f".repeat(500) } }],
      (path) => [{ ...directory(path), pax: { "SCHILY.xattr.user.d": "d".repeat(500) } }, file(`${path}/child`)],
      (path) => [directory(path, 0o700)],
      (path) => [symlink(path, "x".repeat(100))],
      (path) => [symlink(path, "/")],
      (path) => [{ path, type: "character", device: [1, 5] }],
    ];
    const grid = (pick: (row: number, column: number) => number, prefix: string): Entry[] =>
      makers.flatMap((_, row) =>
        makers.flatMap((_, column) => makers[pick(row, column)](`${prefix}-${row}-${column}`)),
      );
    await expectSameAsUmoci(
      [...grid((row) => row, "across"), ...grid((row) => row, "within"), ...grid((_, column) => column, "within")],
      grid((_, column) => column, "across"),
    );
  });

  test("resolves paths and symbolic links inside the image only", async () => {
    const outside = scratch()("outside");
    mkdirSync(outside);
    const tree = await expectSameAsUmoci(
      [
        directory("usr/lib"),
        symlink("lib", "usr/lib"),
        symlink("up", "../../.."),
        symlink("out", outside),
        symlink("usr/odd", "missing/../lib"),
      ],
      [file("lib/a"), file("up/b"), file("out/c"), file("/usr/../d"), file("usr/odd/e"), file("lib/f")],
      [file("lib/.wh.f", "")],
    );
    expect(paths(tree)).toEqual(expect.arrayContaining(["usr/lib/a", "b", `${outside.slice(1)}/c`, "d", "usr/lib/e"]));
    expect(existsSync(`${outside}/c`)).toBe(false);
  });

  test("takes what umoci refuses and overlay runtimes accept", async () => {
    const foreign = {
      ...file("../../above"),
      pax: { "SCHILY.xattr.com.apple.provenance": "x", "SCHILY.xattr.security.selinux": "x" },
    };
    const unpadded = tar([file("was-a-file/child"), foreign]).subarray(0, -1024 - 512 + "../../above".length);
    const tree = await describeImage(`oci:${await layoutOf([file("was-a-file")], unpadded)}`);
    expect(paths(tree)).toEqual(["above", "was-a-file", "was-a-file/child"]);
    expect(tree.join()).not.toMatch(/apple|selinux/);
  });

  test("matches umoci on random layers", async () => {
    const name = fc.constantFrom("a", "b", "c");
    const parent = fc
      .array(fc.constantFrom("p", "q"), { maxLength: 2 })
      .map((names) => names.map((it) => `${it}/`).join(""));
    const entry = fc.oneof(
      fc.tuple(parent, name, fc.nat(9000)).map(([at, name, size]) => file(at + name, noise(size))),
      fc.tuple(parent, name).map(([at, name]) => symlink(at + name, "nowhere")),
      fc.tuple(parent, name).map(([at, name]) => directory(at + name, 0o750)),
      fc
        .tuple(parent, fc.constantFrom("a", "b", "c", "p", "q", ".wh..opq"))
        .map(([at, name]) => file(`${at}.wh.${name}`, "")),
    );
    // Many cases share one image, each in a directory of its own, because a conversion costs more than a case.
    const cases = await fc.sample(
      fc.array(fc.array(entry, { maxLength: 12, size: "max" }), { minLength: 3, maxLength: 3 }),
      { seed: 4, numRuns: 150 },
    );
    const layer = (index: number): Entry[] =>
      cases.flatMap((layers, at) => layers[index].map((entry) => ({ ...entry, path: `${at}/${entry.path}` })));
    expect((await expectSameAsUmoci(layer(0), layer(1), layer(2))).length).toBeGreaterThan(1000);
  });

  test.each([
    "--format=gnu",
    "--format=pax --sparse-version=0.0",
    "--format=pax --sparse-version=0.1",
    "--format=pax --sparse-version=1.0",
  ])("keeps the sparse files and long names of GNU tar %s", async (format) => {
    const path = scratch();
    mkdirSync(path(`root/${"d".repeat(150)}`), { recursive: true });
    const sparse = openSync(path(`root/${"d".repeat(150)}/sparse`), "w");
    // Enough regions for a second level of extents.
    for (let region = 0; region < 1500; region++)
      writeSync(sparse, noise(100, region), 0, 100, 5000 + region * 12 * KIB);
    closeSync(sparse);
    const prepare = `cd root; truncate -s 1T huge; echo end >>huge; truncate -s 1M empty; ln -s ${"t".repeat(150)} link
      chown 3000000:3000000 empty; find . -exec touch -h -d @1500000000 {} +; tar --sparse ${format} -cf ../layer.tar .`;
    await run("sh", ["-ec", prepare], { cwd: path() });
    await exportImage(`oci:${await layoutOf(readFileSync(path("layer.tar")))}`, path("disk.raw"));
    expect(await describeDisk(path("disk.raw"))).toEqual(await describeDirectory(path("root")));
    expect(await withMounted(path("disk.raw"), "ro", 'tail -c 4 "$1/huge"')).toBe("end\n");
    expect(statSync(path("disk.raw")).blocks * 512).toBeLessThan(16 * MIB);
  });

  test("indexes a huge directory, changes it in a later layer, and grows for its inodes", async () => {
    const name = (index: number): string => `${index}`.padEnd(100 + (index % 150), "x");
    const indexes = Array.from({ length: 20_000 }, (_, index) => index);
    const layout = await layoutOf(
      indexes.map((index) => file(`big/${name(index)}`, "")),
      indexes
        .filter((index) => index % 3 === 0)
        .map((index) => file(`big/${index % 2 ? ".wh." : "new"}${name(index)}`, "")),
    );
    const disk = scratch()("disk.raw");
    await exportImage(`oci:${layout}`, disk, { diskSize: 128 * MIB });
    const kept = indexes.filter((index) => index % 6 !== 3).map(name);
    const added = indexes.filter((index) => index % 6 === 0).map((index) => `new${name(index)}`);
    expect(paths(await describeDisk(disk)).sort()).toEqual(
      ["big", ...[...kept, ...added].map((it) => `big/${it}`)].sort(),
    );
    expect(statSync(disk).size).toBe(512 * MIB);
  });

  test("grows for its data, after a layer has freed blocks, and on request", async () => {
    const layout = await layoutOf(
      [file("a", Buffer.alloc(50 * MIB, 1))],
      [file(".wh.a", ""), file("b", Buffer.alloc(150 * MIB, 2))],
    );
    const [small, large] = [scratch()("small.raw"), scratch()("large.raw")];
    await exportImage(`oci:${layout}`, small, { diskSize: 1 });
    expect(await describeDisk(small)).toEqual(await describeUnpacked(`${layout}:test`));
    expect(statSync(small).size).toBe(256 * MIB);
    await exportImage(`oci:${await layoutOf([file("a")], [file("b")])}`, large, { diskSize: 200 * GIB + 1 });
    expect(paths(await describeDisk(large))).toEqual(["a", "b"]);
    expect(statSync(large).size).toBe(200 * GIB + 128 * MIB);
  });

  test("is a 64 GiB disk that Linux can write to, and that resize2fs can grow", async () => {
    const disk = scratch()("disk.raw");
    await exportImage(
      `oci:${await layoutOf(Array.from({ length: 500 }, (_, index) => file(`etc/file-${index}`)))}`,
      disk,
    );
    expect(statSync(disk).size).toBe(64 * GIB);
    await withMounted(disk, "rw", 'cd "$1"; cp -r etc copy; mv copy/file-1 etc/new; rm etc/file-2*; sync -f .');
    expect(statSync(disk).blocks * 512).toBeLessThan(16 * MIB);
    truncateSync(disk, 100 * GIB);
    await run("resize2fs", ["-f", disk]);
    expect(paths(await describeDisk(disk))).toContain("etc/new");
  });
});
