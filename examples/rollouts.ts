// RL rollouts: set an environment up once, fork it eight ways, score each attempt, and keep the best.
import { Sandbox } from "e2b";

// The task is a short tour of 40 cities. A real policy would be a model that acts in the sandbox.
const TASK = `
import json, math, random, sys
if sys.argv[1] == "setup":
    json.dump([(random.random(), random.random()) for _ in range(40)], open("tour.json", "w"))
tour = json.load(open("tour.json"))
if sys.argv[1] == "attempt":
    for _ in range(300):
        i, j = sorted(random.sample(range(len(tour)), 2))
        a, b, c, d = tour[i - 1], tour[i], tour[j - 1], tour[j]
        if math.dist(a, c) + math.dist(b, d) < math.dist(a, b) + math.dist(c, d):
            tour[i:j] = reversed(tour[i:j])
    json.dump(tour, open("tour.json", "w"))
print(sum(map(math.dist, tour, tour[1:] + tour[:1])))
`;

const tourLength = async (sandbox: Sandbox, step: string): Promise<number> =>
  Number((await sandbox.commands.run(`python task.py ${step}`)).stdout);

const origin = await Sandbox.create();
const discarded = new Set([origin]);
try {
  await origin.files.write("task.py", TASK);
  console.log(`start: ${await tourLength(origin, "setup")}`);

  // A fork that could not start is an Error in the list.
  const forks = (await origin.fork({ count: 8 })).filter((fork) => fork instanceof Sandbox);
  if (forks.length === 0) throw new Error("No fork could start.");
  for (const fork of forks) discarded.add(fork);
  const scores = await Promise.all(forks.map((fork) => tourLength(fork, "attempt")));
  for (const score of scores) console.log(`rollout: ${score}`);

  // Paused, it costs nothing, and Sandbox.connect carries on from its state.
  const best = forks[scores.indexOf(Math.min(...scores))];
  await best.pause();
  discarded.delete(best);
  console.log(`kept: ${best.sandboxId}`);
} finally {
  await Promise.all([...discarded].map((sandbox) => sandbox.kill()));
}
