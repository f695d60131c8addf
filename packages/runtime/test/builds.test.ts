// biome-ignore-all lint/suspicious/noTemplateCurlyInString: Builds spell their variables so.
import { Readable } from "node:stream";
import { gzipSync } from "node:zlib";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import { liveHeapBytes } from "../../oci-lazy/test/support/heap.ts";
import { directory, file, hardlink, symlink, tar } from "../../oci-lazy/test/support/tar.ts";
import { archiveEntries } from "../src/builds/copy/archive.ts";
import { wildcardPattern } from "../src/builds/copy/wildcards.ts";
import { Lines } from "../src/builds/lines.ts";
import { BuildLog } from "../src/builds/log.ts";
import { settingsAfter } from "../src/builds/steps.ts";
import { expandVariables } from "../src/builds/variables.ts";

async function pathsIn(archive: Buffer, sources = ["."]): Promise<string[]> {
  const paths: string[] = [];
  for await (const entry of archiveEntries(Readable.from([archive]), sources)) {
    if (entry.type === "file") await Array.fromAsync(entry.content);
    paths.push(entry.path);
  }
  return paths;
}

const TREE = tar([
  directory("./src/"),
  file("./src/a"),
  file("src2/b"),
  { path: "src/pipe", type: "fifo" },
  file("/c"),
]);

test("an archive gives what is at or below the sources", async () => {
  expect(await pathsIn(gzipSync(TREE), ["./src/"])).toEqual(["", "a"]);
  expect(await pathsIn(TREE)).toEqual(["src", "src/a", "src2/b", "c"]);
  await expect(pathsIn(TREE, ["gone"])).rejects.toThrow(/nothing at "gone"/);
});

test.for([
  [tar([file("a/../../b")]), /leads out of it/],
  [tar([hardlink("a", "../etc/shadow")]), /leads out of it/],
  [tar([symlink("a", "/etc"), file("a/b/passwd")]), /behind a link/],
  [tar([file("a/".repeat(3000))]), /too long/],
  [tar([{ path: "a", pax: { size: `${2 ** 40}` } }]), /64 GiB/],
  [tar([file("a", "x".repeat(5000))]).subarray(0, 2000), /not a valid tar/],
  [gzipSync(TREE).subarray(0, 40), /not valid gzip/],
  [Buffer.alloc(2000, "text"), /not a valid tar/],
] as const)("a bad archive is refused: %$", async ([archive, reason]) => {
  await expect(pathsIn(archive)).rejects.toThrow(reason);
});

test("a damaged archive is read or refused, and never hangs", async () => {
  const damage = fc.array(fc.tuple(fc.nat(TREE.length - 1), fc.nat(255)), { maxLength: 3 });
  const property = fc.asyncProperty(damage, fc.nat(TREE.length), async (changes, length) => {
    const archive = Buffer.from(TREE);
    for (const [at, byte] of changes) archive[at] = byte;
    await pathsIn(archive.subarray(0, length)).catch((error) => expect(error.code).toBe("BAD_REQUEST"));
  });
  await fc.assert(property, { seed: 1, numRuns: 200 });
});

test.for([
  ["*.so*", "lib.so.1", true],
  ["*", ".hidden", true],
  ["a?[0-9][^a]", "ab1b", true],
  ["a?[0-9][^a]", "ab1a", false],
  ["\\*", "a", false],
  [`${"*a".repeat(60)}b`, "a".repeat(255), false],
] as const)("%s matching %s is %s", ([pattern, name, matches]) => {
  expect(wildcardPattern(pattern).test(name)).toBe(matches);
});

test("a pattern that is longer than a name is refused", () => {
  expect(() => wildcardPattern(`*[${"a".repeat(4000)}]`)).toThrow(/over 255 characters/);
});

test("a variable's value expands other variables, and runs nothing", () => {
  const text = "$A:${A}b:${B:-c}:${A:+d}:${B:+e}:\\$A:$(id):$B";
  expect(expandVariables([["X", text]], new Map([["A", "a"]]))).toEqual([["X", "a:ab:c:d::$A:$(id):"]]);
});

test.for([
  ["one value of gigabytes", 1, "$A".repeat(50_000)],
  ["values that are gigabytes together", 1000, "${B:-$A$A$A$A$A}".repeat(10)],
  ["too many", 2000, ""],
] as const)("variables are refused before they are made: %s", ([, count, value]) => {
  const settings = { env: { A: "a".repeat(100_000) }, buildEnv: {}, user: "", workingDir: "" };
  const values = Array.from({ length: count }, (_, at) => [`V${at}`, value] as const);
  expect(() => settingsAfter("e2b", settings, { type: "env", values })).toThrow(/2000 variables, of 1 MiB/);
});

test("output becomes plain lines, wherever it is cut", () => {
  const seen: string[] = [];
  const lines = new Lines((line) => seen.push(line));
  for (const byte of Buffer.from("\x1b[31mrød\x1b[0m\r\n10%\r20%\x07\nend")) lines.add("stdout", Buffer.of(byte));
  expect(lines.end()).toBe("rød\n10%\n20%\nend");
  expect(seen).toEqual(["rød", "10%", "20%", "end"]);
});

test("a full log drops output, says so once, and still takes the steps", () => {
  const log = new BuildLog();
  for (let count = 0; count < 2000; count++) log.output("x".repeat(4096));
  log.say("next step");
  expect(log.entries.slice(512).map(({ level }) => level)).toEqual(["warn", "info"]);
});

test("a log keeps its lines, and not the output that they came in", () => {
  const log = new BuildLog();
  const lines = new Lines(log.output);
  const before = liveHeapBytes();
  for (let count = 0; count < 500; count++)
    lines.add("stdout", Buffer.from(`a short line, ${count}`.padEnd(65_536, "\n")));
  expect(liveHeapBytes() - before).toBeLessThan(8 * 2 ** 20);
  expect(log.entries).toHaveLength(500);
});
