import * as fc from "fast-check";
import { expect, test } from "vitest";
import { summarise } from "../src/scheduler/layer-summary.ts";
import { Placer, STRATEGIES, type Strategy } from "../src/scheduler/placement.ts";
import { GiB, layerOf, loadOf, nodeOf, VMM } from "./support/nodes.ts";

const BOOT = { memoryMiB: 1024, layers: [] };
const IMAGE = { memoryMiB: 1024, layers: [layerOf("base", 100e6), layerOf("top", 300e6)] };

function placerOf(count: number, strategy?: Strategy) {
  const clock = { now: 0 };
  const placer = new Placer({ strategy, now: () => clock.now });
  for (let index = 0; index < count; index++) {
    placer.setNode(nodeOf(`n${index}`));
    placer.setLoad(`n${index}`, loadOf());
  }
  const tally = (times: number, needs = BOOT) => {
    const counts: Record<string, number> = {};
    for (let time = 0; time < times; time++) {
      const { id } = placer.place(needs);
      counts[id] = (counts[id] ?? 0) + 1;
    }
    return counts;
  };
  return { placer, clock, tally };
}

test("round robin takes turns, and random reaches every node", () => {
  expect(placerOf(3, "round-robin").tally(9)).toEqual({ n0: 3, n1: 3, n2: 3 });
  expect(Object.keys(placerOf(3, "random").tally(300)).sort()).toEqual(["n0", "n1", "n2"]);
});

test("a burst spreads evenly before any node has reported it", () => {
  expect(placerOf(3).tally(30)).toEqual({ n0: 10, n1: 10, n2: 10 });
});

test("free memory and a node's own starts both count", () => {
  const { placer } = placerOf(3);
  placer.setLoad("n0", loadOf({ availableBytes: 10 * GiB }));
  placer.setLoad("n1", loadOf({ starting: 5 }));
  expect(placer.place(BOOT).id).toBe("n2");
});

test("the one node in a thousand that has an image gets it, until it is busy, full or has dropped it", () => {
  const { placer, clock, tally } = placerOf(1000);
  const digests = IMAGE.layers.map(({ digest }) => digest);
  for (let index = 0; index < 1000; index++) placer.setLayers(`n${index}`, summarise(digests.slice(0, 1)));
  placer.setLayers("n617", summarise(digests));
  expect(tally(5, IMAGE)).toEqual({ n617: 5 });
  const others = Object.keys(tally(20, IMAGE)).filter((id) => id !== "n617");
  expect(others.length).toBeGreaterThan(0);

  for (const id of others) placer.delete(id);
  clock.now += 60_000;
  expect(placer.place(IMAGE).id).toBe("n617");
  placer.setLoad("n617", loadOf({ availableBytes: GiB }));
  const second = placer.place(IMAGE).id;
  expect(second).not.toBe("n617");
  placer.setLayers(second, "");
  placer.setLayers("n3", summarise(digests));
  expect(placer.place(IMAGE).id).toBe("n3");
});

test("the only node with room is found among many, and a full one is better than none", () => {
  const { placer } = placerOf(500);
  for (let index = 0; index < 500; index++)
    if (index !== 77) placer.setLoad(`n${index}`, loadOf({ availableBytes: 0 }));
  expect(placer.place(BOOT).id).toBe("n77");
  expect(placer.place(BOOT, ["n77"]).id).not.toBe("n77");
});

test("a refusal says why", () => {
  const { placer } = placerOf(1);
  const refusal = (code: string, message: RegExp) =>
    expect.objectContaining({ code, message: expect.stringMatching(message) });
  const newer = { ...BOOT, vmm: { ...VMM, cpuFeatures: ["amx"] } };
  expect(() => placer.place(newer)).toThrow(refusal("SNAPSHOT_INCOMPATIBLE", /On n0, .*lacks amx/));
  expect(() => placer.place({ ...BOOT, memoryMiB: 1 << 20 })).toThrow(refusal("SNAPSHOT_INCOMPATIBLE", /1048576 MiB/));
  expect(() => placer.place(BOOT, ["n0"])).toThrow(refusal("NODE_FULL", /No other node/));
  expect(() => new Placer().place(BOOT)).toThrow(refusal("NODE_FULL", /has no node/));
});

test("every strategy finds a node that fits if there is one, and never another", async () => {
  const vmms = [VMM, { ...VMM, name: "qemu" }, { ...VMM, cpuFeatures: [] }, { ...VMM, cpuVendor: "AuthenticAMD" }];
  const node = fc.record({
    vmm: fc.constantFrom(...vmms),
    draining: fc.boolean(),
    gone: fc.boolean(),
    excluded: fc.boolean(),
  });
  const property = fc.property(
    fc.constantFrom(...STRATEGIES),
    fc.array(node, { maxLength: 60, size: "max" }),
    (strategy, nodes) => {
      const placer = new Placer({ strategy });
      for (const [index, { vmm, draining }] of nodes.entries()) {
        placer.setNode(nodeOf(`${index}`, { vmm, draining }));
        placer.setLoad(`${index}`, loadOf());
        placer.setLayers(`${index}`, summarise(IMAGE.layers.map(({ digest }) => digest)));
      }
      for (const [index, { gone }] of nodes.entries()) if (gone) placer.delete(`${index}`);
      const idsOf = (test: (one: (typeof nodes)[number]) => boolean) =>
        nodes.flatMap((one, index) => (test(one) ? [`${index}`] : []));
      const fitting = idsOf(({ vmm, draining, gone, excluded }) => vmm === VMM && !draining && !gone && !excluded);
      const place = () =>
        placer.place(
          { ...IMAGE, vmm: VMM },
          idsOf(({ excluded }) => excluded),
        ).id;
      if (fitting.length > 0) expect(fitting).toContain(place());
      else expect(place).toThrow(/node/);
    },
  );
  await fc.assert(property, { seed: 10, numRuns: 200 });
});
