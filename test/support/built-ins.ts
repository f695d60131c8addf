// Built-in templates take long to make, so each is made once, in a seed of its own.
import { open, readdir } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { lock } from "@varve/native";
import { output } from "./run.ts";
import { TestServer } from "./server.ts";

/** Calls `use` with a repository that has the current template, and that nothing changes meanwhile. */
async function withSeed(name: string, use: (repository: string) => Promise<unknown>): Promise<void> {
  const directory = join(process.env.VARVE_CACHE_DIR ?? tmpdir(), `test-seed-${name}`);
  await using guard = await open(`${directory}.lock`, "w");
  await lock(guard.fd);
  {
    await using server = await TestServer.start({ directory });
    await server.varve("prepare", name);
    await server.varve("gc");
  }
  await use(join(directory, "repository"));
}

/** A server whose repository has `base` and the built-in template. */
export async function serverWith(name: string, args?: readonly string[]): Promise<TestServer> {
  await using undo = new AsyncDisposableStack();
  const server = undo.use(await TestServer.start({ args }));
  await withSeed(name, async (seed) => {
    const parts = (await readdir(seed)).filter((part) => part !== "holds").map((part) => join(seed, part));
    const copy = ["-a", "--no-clobber", ...parts, join(server.directory, "repository")];
    await output("cp", ["-l", ...copy]).catch(() => output("cp", copy));
  });
  undo.move();
  return server;
}
