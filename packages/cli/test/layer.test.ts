import { spawn, spawnSync } from "node:child_process";
import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { copyFileSync, mkdtempSync, readdirSync, readFileSync, rmSync, truncateSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { beforeEach, expect, test } from "vitest";

const MAIN = join(import.meta.dirname, "../src/main.ts");
const VECTORS = join(import.meta.dirname, "../../overlaybd/test/fixtures/upstream");
const vector = (name: string): string => join(VECTORS, name);
const STACK = [0, 1, 2].map((i) => vector(`stack.${i}.lsmt`));
const manifest: { vectors: { name: string; sha256: string }[] } = JSON.parse(
  readFileSync(vector("manifest.json"), "utf8"),
);
const expectedHash = (name: string): string | undefined =>
  manifest.vectors.find((entry) => entry.name === name)?.sha256;
const sha256 = (bytes: Uint8Array): string => createHash("sha256").update(bytes).digest("hex");

let cwd: string;
beforeEach(() => {
  cwd = mkdtempSync(join(tmpdir(), "varve-layer-"));
  return () => rmSync(cwd, { recursive: true });
});

function layer(...args: string[]): { status: number | null; bytes: Buffer; out: string; error: string } {
  const { status, stdout, stderr } = spawnSync(process.execPath, [MAIN, "layer", ...args], { cwd, maxBuffer: 2 ** 26 });
  return { status, bytes: stdout, out: stdout.toString(), error: stderr.toString() };
}

test("cat writes a stack's bytes, from files or from a configuration", () => {
  const upper = { data: vector("upper.data"), index: vector("upper.index") };
  const whole = layer("cat", ...STACK, upper.data, upper.index).bytes;
  expect(sha256(whole)).toBe(expectedHash("stack-3-with-upper"));
  writeFileSync(join(cwd, "config.v1.json"), JSON.stringify({ lowers: STACK.map((file) => ({ file })), upper }));
  expect(layer("cat", "config.v1.json", "--offset", "100", "--length", "8KiB").bytes).toEqual(
    whole.subarray(100, 8292),
  );
});

test("info describes a layer, for people and for programs", () => {
  expect(layer("info", vector("single.lsmt")).out).toMatch(/Device size +4 MiB\n.*Tag +golden single layer/s);
  expect(JSON.parse(layer("info", "--json", vector("single.zfile.tar")).out)).toMatchObject([
    {
      kind: "committed",
      virtualSize: 4 * 2 ** 20,
      fileSize: 44032,
      tar: true,
      compression: { blockSize: 4096, checksums: true },
    },
  ]);
});

test("pack keeps a sparse image's bytes and stores no zeros", () => {
  const raw = Buffer.concat([randomBytes(5120), Buffer.alloc(2 ** 20), randomBytes(512)]);
  writeFileSync(join(cwd, "disk image"), raw);
  truncateSync(join(cwd, "disk image"), 2 ** 40);
  const packed = JSON.parse(layer("pack", "disk image", "out", "--tar", "--tag", "\x1b[2J", "--json").out);
  expect(packed.digest).toBe(`sha256:${sha256(readFileSync(join(cwd, "out")))}`);
  expect(sha256(layer("cat", "out", "--length", String(raw.length)).bytes)).toBe(sha256(raw));
  const described = layer("info", "out").out;
  expect(described).toMatch(/12 KiB of data and 1024 GiB of zeros.*zstd, 4 KiB blocks/s);
  expect(described).not.toContain("\x1b");
});

test("merge flattens layers, and never takes a layer for its output unasked", () => {
  copyFileSync(STACK[2], join(cwd, "top"));
  expect(layer("merge", STACK[0], STACK[1], "top")).toMatchObject({
    status: 1,
    error: expect.stringContaining("--force"),
  });
  expect(layer("merge", STACK[0], STACK[1], "top", "-o", "top", "--force", "--compression", "lz4").status).toBe(0);
  expect(sha256(layer("cat", "top").bytes)).toBe(expectedHash("stack-3"));
});

test("damage makes cat and verify fail, with the file and the place", () => {
  writeFileSync(join(cwd, "bad"), readFileSync(vector("single.zstd-4k-crc.zfile")).fill(1, 5000, 5004));
  const message = /^varve: bad is damaged at byte \d+: block \d+ fails its checksum\. [^\n]*\n$/;
  expect(layer("cat", "bad")).toMatchObject({ status: 1, error: expect.stringMatching(message) });
  const verified = layer("verify", "--json", "bad", STACK[0]);
  expect(verified).toMatchObject({ status: 1, error: expect.stringMatching(message) });
  expect(JSON.parse(verified.out)).toMatchObject([
    { ok: false, code: "OVERLAYBD_CORRUPT" },
    { ok: true, checksums: false },
  ]);
});

test.each([
  [["verify", vector("manifest.json")], /names no layers/],
  [["cat", "missing"], /Cannot open missing: ENOENT/],
  [["cat", STACK[0], "--offset", "1GiB"], /The device has 2097152 bytes/],
  [["pack", vector("plain.bin"), "out"], /whole sectors/],
  [["pack", STACK[0], "out", "--block-size", "64k"], /32 KiB/],
  [["pack", STACK[0], "."], /exists already/],
  [["merge", STACK[0]], /Name the file to write/],
])("%j fails in one line and leaves nothing", (args, message) => {
  const { status, error } = layer(...args);
  expect([status, error.split("\n").length, readdirSync(cwd)]).toEqual([1, 2, []]);
  expect(error).toMatch(message);
});

test("an interrupt removes the half-written layer", async () => {
  writeFileSync(join(cwd, "raw"), Buffer.from(randomBytes(2 ** 25).toString("hex")));
  const child = spawn(process.execPath, [MAIN, "layer", "pack", "raw", "out", "--level", "19", "--threads", "1"], {
    cwd,
  });
  await expect.poll(() => readdirSync(cwd).length, { timeout: 60_000, interval: 5 }).toBe(2);
  child.kill("SIGINT");
  expect(await once(child, "exit")).toEqual([130, null]);
  expect(readdirSync(cwd)).toEqual(["raw"]);
});
