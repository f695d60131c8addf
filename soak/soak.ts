import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { Sandbox, Volume } from "e2b";
import { type Census, leaksBetween, takeCensus } from "./census.ts";
import { Client } from "./client.ts";
import { describeError, type Fault } from "./excuses.ts";
import { Faults } from "./faults.ts";
import { ask } from "./http.ts";
import { privateMiB, type Trend, trendOf } from "./memory.ts";
import { guestOperations } from "./operations/guest.ts";
import { lifecycleOperations, lists } from "./operations/lifecycle.ts";
import type { Operation } from "./operations/operation.ts";
import { verifyVolume, volumeOperations, workspaceOperation } from "./operations/storage.ts";
import { templateOperations } from "./operations/templates.ts";
import { Random } from "./random.ts";
import { POOL_SIZE, teamOf, type World } from "./world.ts";

/** A kill resets a process's memory, so the second half has none. */
const EARLY_FAULTS: Fault[] = ["server kill", "server kill", "daemon kill", "registry outage", "full disk"];
const LATE_FAULTS: Fault[] = ["registry outage", "full disk"];
const FAULT_GAP_MS_MAX = 15_000;
const OPERATION_MS_MAX = 600_000;
/** A pool keeps its largest size for a minute. */
const SETTLING_MS = 100_000;
const FATAL_LINE = /^\{"level":60,.*/gm;
const COLLECT_ALL = { expiry: { totalBytes: 1 } };

export interface SoakOptions {
  readonly seed: string;
  readonly durationMs: number;
  readonly clients: number;
  /** A client's mean wait between operations. */
  readonly thinkMs: number;
  /** Ends the mix early. The final checks still run. */
  readonly signal?: AbortSignal;
  readonly log: (line: string) => void;
}

/** Checks all that a client owns, and deletes it. */
const finish: Operation = {
  name: "final check",
  weight: 0,
  async run(client) {
    await lists(client);
    for (const member of client.members) {
      await client.resume(member);
      await client.kill(member);
    }
    for (const source of client.sources) {
      await client.kill(await client.create(source));
      await client.deleteSource(source);
    }
    await verifyVolume(client);
    if (client.volume) await Volume.destroy(client.volume.volume.volumeId, client.sdk);
  },
};

/** After a finding the model means nothing, so the client deletes whatever it may own. */
const startOver: Operation = {
  name: "start over",
  weight: 0,
  async run(client) {
    const { sdk } = client;
    for (const id of (await client.call(() => client.listed())).keys()) await client.call(() => Sandbox.kill(id, sdk));
    for (const name of new Set([...[...client.sources].map(({ name }) => name), client.latestName])) {
      await client.call(() => Sandbox.deleteSnapshot(name, sdk));
    }
    for (const { volumeId } of await client.call(() => Volume.list(sdk))) {
      await client.call(() => Volume.destroy(volumeId, sdk));
    }
    client.members.clear();
    client.sources.clear();
    client.volume = undefined;
  },
};

function count<Key>(counts: Map<Key, number>, key: Key): void {
  counts.set(key, (counts.get(key) ?? 0) + 1);
}

export class Soak {
  readonly findings: string[] = [];
  readonly done = new Map<string, number>();
  readonly injected = new Map<Fault, number>();
  readonly excused = new Map<Fault, number>();
  readonly memory = new Map<string, Trend>();
  readonly operations: readonly Operation[];
  readonly #world: World;
  readonly #options: SoakOptions;
  readonly #faults: Faults;
  #idle: Census | undefined;

  constructor(world: World, options: SoakOptions) {
    this.#world = world;
    this.#options = options;
    this.#faults = new Faults(world, new Random(`${options.seed}/timing`));
    const workspaces = world.workspace ? [workspaceOperation] : [];
    this.operations = [
      ...templateOperations,
      ...volumeOperations,
      ...workspaces,
      ...lifecycleOperations,
      ...guestOperations,
    ];
  }

  async run(): Promise<void> {
    const { clients: length, signal, log } = this.#options;
    this.#idle = await this.#idleCensus();
    const clients = await Promise.all(Array.from({ length }, (_, index) => this.newClient(index)));
    const ending = new AbortController();
    const ended = AbortSignal.any([ending.signal, ...(signal ? [signal] : [])]);
    const untried = new Set(this.operations);
    const disturbing = this.#disturb(ended).catch((error) => this.#find(`A fault: ${describeError(error)}`));
    const working = clients.map(async (client) => (await this.#work(client, untried, ended)) && client);
    await disturbing;
    ending.abort();
    const sound = (await Promise.all(working)).filter((client) => client !== false);
    log("checking all that is left, and deleting it");
    const finished = await Promise.all(sound.map((client) => this.#perform(client, finish)));
    const daemonLog = readFileSync(join(this.#world.server.directory, "block/daemon.log"), "utf8");
    for (const line of daemonLog.match(FATAL_LINE) ?? []) this.#find(`The daemon logged ${line}`);
    // What a failed client owns is still there.
    if (finished.filter(Boolean).length < length) return log("not looking for leaks, because a client failed");
    for (const leak of await this.leaks(SETTLING_MS)) this.#find(leak);
  }

  /** What the idle server has beyond what it had at first, once it has had time to let go. */
  async leaks(withinMs: number): Promise<string[]> {
    for (const end = performance.now() + withinMs; ; await setTimeout(1000)) {
      await ask(this.#world.server.sdk, "POST /varve/gc", COLLECT_ALL);
      const leaks = this.#idle ? leaksBetween(this.#idle, await takeCensus(this.#world)) : [];
      if (leaks.length === 0 || performance.now() >= end) return leaks;
    }
  }

  async newClient(index: number): Promise<Client> {
    const team = teamOf(index);
    const { key } = await ask(this.#world.server.sdk, "POST /varve/keys", { team });
    const onExcused = (fault: Fault): void => count(this.excused, fault);
    const random = new Random(`${this.#options.seed}/${team}`);
    return new Client(team, key, random, { world: this.#world, faults: this.#faults, onExcused });
  }

  async #idleCensus(): Promise<Census> {
    await ask(this.#world.server.sdk, "POST /varve/gc", COLLECT_ALL);
    for (let previous: Census | undefined; ; await setTimeout(500)) {
      const census = await takeCensus(this.#world);
      const isFull = census.folder.filter((path) => path.startsWith("machines/")).length === POOL_SIZE;
      if (isFull && JSON.stringify(previous) === JSON.stringify(census)) return census;
      previous = census;
    }
  }

  /** Gives false if the client cannot go on. */
  async #work(client: Client, untried: Set<Operation>, ended: AbortSignal): Promise<boolean> {
    const { seed, thinkMs, signal } = this.#options;
    const pace = new Random(`${seed}/${client.team}/pace`);
    const deck = client.random.deal(this.operations.flatMap((one) => Array<Operation>(one.weight).fill(one)));
    while (!signal?.aborted) {
      await setTimeout(pace.below(2 * thinkMs), undefined, { signal: ended }).catch(() => {});
      // However short the run, every operation has its turn.
      const [operation] = ended.aborted ? untried : [deck.next().value];
      if (!operation) break;
      untried.delete(operation);
      if (!(await this.#perform(client, operation))) return false;
    }
    return true;
  }

  async #perform(client: Client, operation: Operation): Promise<boolean> {
    const startedAt = performance.now();
    const { promise: hung, reject } = Promise.withResolvers<never>();
    using _timer = globalThis.setTimeout(() => reject(new Error("It hangs.")), OPERATION_MS_MAX);
    try {
      await Promise.race([operation.run(client), hung]);
      count(this.done, operation.name);
      return true;
    } catch (error) {
      const faults = this.#faults.since(startedAt).join(", ") || "no fault";
      const places = (error instanceof Error && error.stack?.match(/(?<=\/soak\/)[\w/]+\.ts:\d+/g)) || [];
      this.#find(`${client.team}, ${operation.name}, under ${faults}: ${describeError(error)} [${places.join(" ")}]`);
      return operation !== startOver && (await this.#perform(client, startOver));
    }
  }

  async #disturb(ended: AbortSignal): Promise<void> {
    const { seed, durationMs, log } = this.#options;
    const random = new Random(`${seed}/faults`);
    const gapMs = Math.min(FAULT_GAP_MS_MAX, durationMs / 20);
    // The server starts another, and no client notices.
    let daemon = this.#world.daemonPid();
    const checkDaemon = (): void => {
      const now = this.#world.daemonPid();
      if (daemon !== undefined && now !== daemon) this.#find("The daemon ended by itself.");
      daemon = now;
    };
    const half = async (faults: Fault[]): Promise<void> => {
      const end = performance.now() + durationMs / 2;
      const deck = random.deal(faults);
      while (performance.now() < end || faults.some((fault) => !this.injected.has(fault))) {
        await setTimeout(gapMs / 2 + random.below(gapMs), undefined, { signal: ended }).catch(() => {});
        if (ended.aborted) return;
        const fault = deck.next().value;
        log(`${fault}, after ${[...this.done.values()].reduce((sum, each) => sum + each, 0)} operations`);
        checkDaemon();
        await this.#faults.inject(fault, gapMs);
        if (fault === "daemon kill") daemon = this.#world.daemonPid();
        count(this.injected, fault);
      }
    };
    await half(EARLY_FAULTS);
    checkDaemon();
    await this.#watchMemory(() => half(LATE_FAULTS));
  }

  async #watchMemory(during: () => Promise<void>): Promise<void> {
    const pids = { server: this.#world.server.pid, daemon: this.#world.daemonPid() ?? 0 };
    const watched = Object.entries(pids).map(([name, pid]) => ({ name, pid, samples: [privateMiB(pid)] }));
    using _sampling = setInterval(() => {
      for (const { pid, samples } of watched) if (existsSync(`/proc/${pid}`)) samples.push(privateMiB(pid));
    }, 1000);
    await during();
    for (const { name, pid, samples } of watched) {
      const trend = trendOf(samples);
      this.memory.set(name, trend);
      if (!existsSync(`/proc/${pid}`)) this.#find(`The ${name} ended by itself.`);
      else if (trend.verdict === "grows")
        this.#find(`The ${name} grew from ${trend.earlierMiB} to ${trend.laterMiB} MiB.`);
    }
  }

  #find(finding: string): void {
    this.findings.push(finding);
    this.#options.log(`FINDING ${finding}`);
  }
}
