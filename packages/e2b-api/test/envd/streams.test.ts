// What the server holds for a client that waits or polls.
import { setImmediate } from "node:timers/promises";
import type { FileChange, Guest, GuestUser } from "@varve/runtime";
import { expect, onTestFinished, test, vi } from "vitest";
import { type Call, streamOf } from "../../src/envd/call.ts";
import type { WatchRequest } from "../../src/envd/gen/filesystem_pb.ts";
import type { SandboxDirectory } from "../../src/envd/sandboxes.ts";
import { PolledWatchers, WatchedDirectory } from "../../src/envd/watchers.ts";

test("a silent stream gets keepalives, which leave nothing behind", async () => {
  const timers = vi.spyOn(globalThis, "setInterval");
  onTestFinished(() => timers.mockRestore());
  const item = Promise.withResolvers<IteratorResult<string>>();
  const reactions = vi.spyOn(item.promise, "then");
  const source = { [Symbol.asyncIterator]: () => ({ next: () => item.promise }), [Symbol.dispose]: vi.fn() };
  const call = { request: { headers: {} }, signal: new AbortController().signal } as Call;
  const stream = streamOf(call, source, { first: "first", keepalive: "keepalive", of: (text: string) => text });
  expect((await stream.next()).value).toBe("first");
  const [[onSilence]] = timers.mock.calls;
  for (let count = 0; count < 5; count++) {
    const next = stream.next();
    await setImmediate();
    onSilence();
    expect((await next).value).toBe("keepalive");
  }
  expect(reactions).toHaveBeenCalledOnce();
  item.resolve({ value: "output" });
  expect((await stream.next()).value).toBe("output");
  await stream.return(undefined);
  expect(source[Symbol.dispose]).toHaveBeenCalled();
});

/** Gives a poll of a watcher that has seen writes to files with 1 MiB of metadata each. */
async function watchWrites(names: string): Promise<() => unknown[]> {
  const attributes = new Map([["key", "x".repeat(1 << 20)]]);
  const files = {
    stat: async (path: string) => ({ path, kind: "file", mode: 0, size: 0, modifiedAt: new Date(), attributes }),
    watch: async () =>
      Object.assign(
        [...names].map((name): FileChange => ({ name, type: "write" })),
        { [Symbol.dispose]() {} },
      ),
  };
  const user = { resolvePath: () => "/", accounts: { userName: String, groupName: String } } as unknown as GuestUser;
  const request = { includeEntry: true, allowNetworkMounts: true } as WatchRequest;
  const watchers = new PolledWatchers({} as SandboxDirectory);
  onTestFinished(() => watchers[Symbol.dispose]());
  const id = await watchers.create("a", { files } as unknown as Guest, new WatchedDirectory(request, user));
  await setImmediate();
  return () => watchers.drain("a", id).map(({ name }) => name);
}

test("a polled watcher's limit counts its entries, and repeats only once", async () => {
  const overfull = await watchWrites("abcdefgh");
  expect(overfull()).toEqual([..."abcd"]);
  expect(overfull).toThrow("more events than it can hold");
  const repeating = await watchWrites("aaaaaaab");
  expect([repeating(), repeating()]).toEqual([["a", "b"], []]);
});
