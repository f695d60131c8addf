import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync, statSync, writeFileSync } from "node:fs";
import { open } from "node:fs/promises";
import { text } from "node:stream/consumers";
import { inspectImage } from "@varve/oci-lazy";
import { encodeTrace } from "@varve/overlaybd";
import { BlockDaemon } from "@varve/ublk";
import { describe, expect, test, vi } from "vitest";
import { output, run, VARVE } from "../../../test/support/run.ts";
import { GIB, MIB, noise, scratch } from "../../oci-lazy/test/support/files.ts";
import { lacks, run as tool } from "../../oci-lazy/test/support/programs.ts";
import { FaultyProxy } from "../../oci-lazy/test/support/proxy.ts";
import { startRegistry } from "../../oci-lazy/test/support/registry.ts";
import { file } from "../../oci-lazy/test/support/tar.ts";
import { layoutOf } from "../../oci-lazy/test/support/trees.ts";

describe.skipIf(lacks("debugfs"))("varve image", () => {
  test("converts, inspects and exports", async () => {
    const cwd = scratch()();
    const image = (...args: string[]): Promise<string> => output(VARVE, ["image", ...args], { cwd });
    writeFileSync(`${cwd}/trace`, encodeTrace([{ layer: 0, offset: 0, length: 4096 }]));
    const source = `oci:${await layoutOf([file("etc/motd", "hello")], [file("app")])}`;
    const digest = await image("convert", source, "oci:out:v1", "--disk-size", "2GiB", "--trace", "trace");
    const description = JSON.parse(await image("inspect", "--json", "oci:out:v1"));
    expect(description).toMatchObject({ digest, format: "overlaybd", hasTrace: true, layers: { length: 2 } });
    expect(await image("inspect", source)).toMatch(/Format +oci\n[\s\S]*LAYER +SIZE\nsha256:/);
    await image("export", "oci:out", "disk.raw");
    expect(statSync(`${cwd}/disk.raw`).size).toBe(2 * GIB);
    expect(await tool("debugfs", ["-R", "cat /etc/motd", `${cwd}/disk.raw`])).toBe("hello");
    expect(readdirSync(cwd).sort()).toEqual(["disk.raw", "out", "trace"]);
  });

  test("gives one line for bad input", async () => {
    const cwd = scratch()();
    const source = `oci:${await layoutOf([file("large", noise(2 * MIB))])}`;
    const cases: [string[], RegExp][] = [
      [["inspect", "oci:missing"], /not found/],
      [["inspect", "--platform", "linux/s390x", source], /platform/],
      [["export", "--max-layer-size", "1MiB", source, "disk.raw"], /expands past the limit/],
      [["warm", "--data-dir", "data", source], /varve image convert/],
    ];
    for (const [args, message] of cases) {
      const { status, stderr } = await run(VARVE, ["image", ...args], { cwd });
      expect([status, stderr.replace(/^Converting.*\n/gm, "")]).toEqual([1, expect.stringMatching(/^varve: .*\n$/)]);
      expect(stderr).toMatch(message);
    }
    expect(readdirSync(cwd)).toEqual([]);
  });
});

describe.skipIf(lacks("docker-registry", "root", "/dev/fuse"))("varve image, with a registry", () => {
  async function push(host: string, name: string, cache: string): Promise<void> {
    const source = `oci:${await layoutOf([file("large", noise(3 * MIB))], [file(name)])}`;
    await output(VARVE, ["image", "convert", source, `docker://${host}/${name}`], { env: { XDG_CACHE_HOME: cache } });
  }

  test("warms the daemon's cache, so that a device needs no registry", async () => {
    const path = scratch();
    await using registry = await startRegistry();
    const proxy = await FaultyProxy.start(registry.host);
    for (const name of ["one", "two"]) await push(registry.host, name, path("cache"));
    expect(readdirSync(path("cache/varve/layers/blobs/sha256"))).toHaveLength(3);

    await using cleanup = new AsyncDisposableStack();
    const daemon = cleanup.use(await BlockDaemon.start({ directory: path("data/block"), cacheBytes: 64 * MIB }));
    cleanup.defer(() => daemon.shutdown());
    expect(await output(VARVE, ["image", "warm", "--data-dir", path("data"), `${proxy.host}/one`])).toMatch(
      /is warm.* of 64 MiB/,
    );
    const lowers = (await inspectImage(`${proxy.host}/one`)).layers.flatMap(({ location }) => location ?? []);
    proxy.handler = ({ response }) => void response.writeHead(404).end();
    await using device = await open((await daemon.attach({ kind: "disk", lowers })).path);
    const { buffer } = await device.read(Buffer.alloc(16 * MIB), { position: 96 * MIB });
    expect(buffer.includes(noise(3 * MIB))).toBe(true);
  });

  test("leaves nothing behind when it is interrupted", async () => {
    const cwd = scratch()();
    await using registry = await startRegistry();
    await push(registry.host, "app", scratch()());
    const [{ digest }] = (await inspectImage(`${registry.host}/app`)).layers;
    const proxy = await FaultyProxy.start(registry.host);
    proxy.handler = ({ request, pass }) => (request.url?.endsWith(digest) ? undefined : pass());
    const child = spawn(VARVE, ["image", "export", `${proxy.host}/app`, "disk.raw"], { cwd });
    await vi.waitUntil(() => proxy.count(new RegExp(digest)), 60_000);
    child.kill("SIGINT");
    expect(await Promise.all([text(child.stderr), once(child, "exit")])).toEqual([
      "varve: Stopped by SIGINT.\n",
      [130, null],
    ]);
    expect(readdirSync(cwd)).toEqual([]);
  });
});
