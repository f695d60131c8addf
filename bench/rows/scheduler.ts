import { LRUCache } from "lru-cache";
import { pino } from "pino";
import { Etcd, put, type Write } from "../../packages/cluster/src/etcd/etcd.ts";
import { BINDINGS, LAYERS, LOADS, MEMBERS, type Needs, NODES, OWNED } from "../../packages/cluster/src/records.ts";
import { openScheduler, type Scheduler, serveScheduler } from "../../packages/cluster/src/scheduler/index.ts";
import { summarise } from "../../packages/cluster/src/scheduler/layer-summary.ts";
import { Placer, type Strategy } from "../../packages/cluster/src/scheduler/placement.ts";
import { GiB, layerOf, loadOf, nodeOf, VMM } from "../../packages/cluster/test/support/nodes.ts";
import { TestEtcd } from "../../test/support/etcd.ts";
import { type BenchContext, elapsedMs, type Row } from "../row.ts";

const MiB = 2 ** 20;
const BASES = 100;
const WRITES_PER_TRANSACTION = 128;

function seededRandom(seed: number): () => number {
  let state = seed;
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return state / 2 ** 32;
  };
}

/** The image of rank N is used in proportion to 1/N. Each has one of a few bases, its own top layer, and its memory. */
function catalogueOf(images: number, random: () => number): () => Needs {
  let total = 0;
  const bounds = Array.from({ length: images }, (_, rank) => (total += 1 / (rank + 1)));
  return () => {
    const drawn = random() * total;
    let [low, high] = [0, images - 1];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (bounds[middle] < drawn) low = middle + 1;
      else high = middle;
    }
    const sizes = { [`base-${low % BASES}`]: 100, [`top-${low}`]: 20 + ((low * 37) % 160), [`memory-${low}`]: 40 };
    return {
      memoryMiB: 1024,
      vmm: VMM,
      layers: Object.entries(sizes).map(([name, size]) => layerOf(name, size * MiB)),
    };
  };
}

/** Gives a round of placements, each with a look-up, against a scheduler whose etcd holds that many nodes and bindings. */
async function clusterOf(
  { cleanup, small, note }: BenchContext,
  nodes: number,
  bindings: number,
): Promise<() => Promise<number>> {
  const settings = { endpoints: [cleanup.use(await TestEtcd.start()).url] };
  const etcd = cleanup.use(new Etcd(settings));
  const random = seededRandom(1);
  const draw = catalogueOf(100_000, random);
  const lease = await etcd.grant(3600);
  const writes: Write[] = [];
  for (let index = 0; index < nodes; index++) {
    const id = `node${index}`;
    const summary = summarise(
      Array.from({ length: 100 }, draw).flatMap(({ layers }) => layers.map(({ digest }) => digest)),
    );
    const load = loadOf({ availableBytes: (20 + 40 * random()) * GiB });
    writes.push(put(MEMBERS, id, { epoch: id, name: id, timeoutMs: 60_000, fenced: false }));
    writes.push(put(NODES, id, nodeOf(id), lease), put(LOADS, id, load, lease), put(LAYERS, id, { summary }, lease));
  }
  for (let index = 0; index < bindings; index++) {
    const binding = { node: `node${index % nodes}`, team: "default", state: "running" } as const;
    writes.push(put(BINDINGS, `s${index}`, binding), put(OWNED, `${binding.node}/s${index}`, binding));
  }
  for (let at = 0; at < writes.length; at += WRITES_PER_TRANSACTION) {
    await etcd.transact([], writes.slice(at, at + WRITES_PER_TRANSACTION));
  }
  const common = { access: { token: "0123456789abcdef" }, logger: pino({ enabled: false }) };
  const scheduler = cleanup.use(await openScheduler({ ...common, etcd: settings }));
  const { port } = cleanup.use(await serveScheduler({ ...common, scheduler, host: "127.0.0.1", port: 0 }));
  const remote = cleanup.use(await openScheduler({ ...common, remotes: [`http://127.0.0.1:${port}`] }));
  const count = small ? 20 : 1000;
  const round = async (through: Scheduler, { lookUp }: { readonly lookUp: boolean }): Promise<number> => {
    const asked = Array.from({ length: count }, draw);
    const work = async (): Promise<void> => {
      for (const needs of asked) {
        await through.schedule(needs, { exclude: [] });
        if (lookUp && !(await through.lookUp(`s${Math.floor(random() * bindings)}`)))
          throw new Error("A binding is missing.");
      }
    };
    return (1000 * (await elapsedMs(work))) / count;
  };
  // Until the scheduler has listed everything, and is compiled.
  for (let time = 0; time < 3; time++) await round(remote, { lookUp: true }).catch(() => {});
  for (let time = 0; time < 10; time++) await round(scheduler, { lookUp: false });
  note(
    `among ${nodes} nodes the choice alone, without gRPC or etcd, takes ${(await round(scheduler, { lookUp: false })).toFixed(1)} µs`,
  );
  note(`among ${nodes} nodes a placement and a look-up take ${(await round(remote, { lookUp: true })).toFixed(0)} µs`);
  return () => round(remote, { lookUp: false });
}

interface SimulatedNode {
  readonly cache: LRUCache<string, true>;
  running: number;
  starting: number;
}

/** Gives the GiB that nodes fetch, from empty caches on. They report as late as real ones do. */
function simulate(strategy: Strategy, { small, note }: BenchContext): number {
  const [nodeCount, images, seconds] = small ? [20, 1000, 30] : [200, 100_000, 1000];
  const [perSecond, lifeSeconds] = [nodeCount, 60];
  const clock = { now: 0 };
  const placer = new Placer({ strategy, random: seededRandom(2), now: () => clock.now });
  const draw = catalogueOf(images, seededRandom(3));
  const nodes = new Map<string, SimulatedNode>();
  for (let index = 0; index < nodeCount; index++) {
    nodes.set(`${index}`, { cache: new LRUCache({ maxSize: 20 * GiB }), running: 0, starting: 0 });
    placer.setNode(nodeOf(`${index}`));
  }
  const started: SimulatedNode[][] = [];
  let [coldBytes, busiest] = [0, 0];
  for (let second = 0; second < seconds; second++) {
    for (const node of started[second - lifeSeconds] ?? []) node.running--;
    for (const [id, { cache, running, starting }] of nodes) {
      // A sandbox touches a quarter of its memory.
      placer.setLoad(
        id,
        loadOf({ running, starting, committedBytes: running * GiB, availableBytes: (60 - running / 4) * GiB }),
      );
      if ((second + Number(id)) % 10 === 0) placer.setLayers(id, summarise([...cache.keys()]));
    }
    for (const node of nodes.values()) node.starting = 0;
    started[second] = Array.from({ length: perSecond }, (_, index) => {
      clock.now = 1000 * (second + index / perSecond);
      const needs = draw();
      const node = nodes.get(placer.place(needs).id) as SimulatedNode;
      const cold = needs.layers.filter(({ digest }) => !node.cache.get(digest));
      for (const { digest, size } of cold) {
        node.cache.set(digest, true, { size });
        coldBytes += size;
      }
      if (cold.length > 0) node.starting++;
      busiest = Math.max(busiest, ++node.running);
      return node;
    });
  }
  note(`${strategy}: the busiest node had ${busiest} sandboxes, where the mean is ${Math.min(lifeSeconds, seconds)}`);
  return coldBytes / GiB;
}

export const rows: Row[] = [
  {
    id: "schedule-1000",
    unit: "µs",
    rounds: 9,
    prepare: async (context) => ({
      value: await clusterOf(context, context.small ? 20 : 1000, context.small ? 200 : 100_000),
      baseline: await clusterOf(context, 10, context.small ? 100 : 1000),
    }),
  },
  {
    id: "locality-bytes",
    unit: "GiB",
    // It is seeded, and counts bytes.
    rounds: 1,
    prepare: async (context) => ({
      value: () => simulate("weighted", context),
      baseline: () => simulate("round-robin", context),
    }),
  },
];
