import { expect, test, vi } from "vitest";
import type { Host } from "../src/machine/host.ts";
import type { Templates } from "../src/snapshots/templates.ts";
import { Helpers } from "../src/volumes/helpers.ts";
import type { Ledger, OpenVolume } from "../src/volumes/ledger.ts";

vi.mock("../src/volumes/drives.ts", () => ({ attachVolume: async () => ({}) }));
vi.mock("../src/store/snapshots.ts", () => ({ documentKey: () => "" }));
vi.mock("../src/machine/launch.ts", () => {
  const done = async (): Promise<void> => {};
  const machine = { start: done, onDeath: done, withRack: done, destroy: done, [Symbol.asyncDispose]: done };
  return { launch: async () => machine };
});

test("the place of an idle helper goes to one start only", async () => {
  const store = {
    snapshots: { get: () => ({ content: { disk: [], traces: [] } }) },
    blobs: { lease: () => new DisposableStack() },
    transfers: { hold: async () => true },
  };
  const [host, templates] = [{ store, background: {} }, { obtain: async () => ({}) }] as unknown as [Host, Templates];
  await using helpers = new Helpers(host, templates, {} as Ledger);
  const start = (id: string) => helpers.start({ document: { id, name: id } } as OpenVolume, false);
  const [first] = await Promise.all(Array.from({ length: 16 }, (_, index) => start(`busy${index}`)));
  first[Symbol.dispose]();
  expect(await Promise.allSettled([start("early"), start("late")])).toMatchObject([
    { status: "fulfilled" },
    { reason: { code: "UNAVAILABLE", message: expect.stringContaining("16 other volumes") } },
  ]);
});
