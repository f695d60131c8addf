import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { setTimeout } from "node:timers/promises";
import { Sandbox, type Volume } from "e2b";
import { assertSurvey, type Contents, DISK, MEMORY, PORT, ROOT, sh, survey } from "./contents.ts";
import { describeError, excuseFor, type Fault } from "./excuses.ts";
import type { Faults } from "./faults.ts";
import { ask } from "./http.ts";
import type { Random } from "./random.ts";
import type { World } from "./world.ts";

const SANDBOXES_MAX = 3;
const SOURCES_MAX = 2;
/** No sandbox expires, and no request times out, unless an operation wants that. */
export const LIFETIME_MS = 20 * 86_400_000;
const REQUEST_MS = 300_000;

/** A sandbox, as the model has it. */
export interface Member {
  readonly sandbox: Sandbox;
  readonly onTimeout: "kill" | "pause";
  contents: Contents;
  online: boolean;
  state: "running" | "paused";
  /** False after a boot, until its directories and its web server are there. */
  furnished: boolean;
}

/** A snapshot or a template. */
export interface Source {
  readonly name: string;
  readonly contents: Contents;
  readonly isSnapshot: boolean;
}

export interface VolumeModel {
  readonly volume: Volume;
  /** By their paths where it is mounted. */
  contents: Contents;
  holder?: Member;
}

export interface Surroundings {
  readonly world: World;
  readonly faults: Faults;
  onExcused(fault: Fault, description: string): void;
}

/** One team, which does one thing at a time, and knows all that it should own. */
export class Client {
  readonly members = new Set<Member>();
  readonly sources = new Set<Source>();
  volume: VolumeModel | undefined;
  readonly team: string;
  readonly random: Random;
  readonly world: World;
  readonly sdk;
  readonly #surroundings: Surroundings;
  latestName = "none";
  #names = 0;

  constructor(team: string, apiKey: string, random: Random, surroundings: Surroundings) {
    this.team = team;
    this.random = random;
    this.world = surroundings.world;
    this.sdk = { ...this.world.server.sdk, apiKey, retries: 0, requestTimeoutMs: REQUEST_MS };
    this.#surroundings = surroundings;
  }

  newName(kind: string): string {
    this.latestName = `${kind}-${this.#names++}`;
    return this.latestName;
  }

  newSeed(): number {
    return this.random.below(2 ** 32);
  }

  /** Repeats a request for as long as a fault excuses its failure. */
  call<T>(request: () => Promise<T>): Promise<T> {
    return this.#repeat(request, async () => undefined);
  }

  /**
   * For a request that must not be done twice. After a failure `outcome` looks for its result, which may be there only
   * if the server was killed: a request that is refused changes nothing.
   */
  change<T>(request: () => Promise<T>, outcome: () => Promise<T | undefined>): Promise<T> {
    this.#surroundings.faults.noteChange();
    return this.#repeat(request, outcome);
  }

  async #repeat<T>(request: () => Promise<T>, outcome: () => Promise<T | undefined>): Promise<T> {
    for (;;) {
      const startedAt = performance.now();
      try {
        return await request();
      } catch (error) {
        const fault = this.excuse(error, startedAt);
        await this.#surroundings.faults.over();
        const result = await this.call(outcome);
        if (result === undefined) continue;
        assert.equal(fault, "server kill", `It took effect, though it failed with ${describeError(error)}`);
        return result;
      }
    }
  }

  /** Throws the error, unless a fault since that time allows it. */
  excuse(error: unknown, since: number): Fault {
    const fault = excuseFor(error, this.#surroundings.faults.since(since));
    if (!fault) throw error;
    this.#surroundings.onExcused(fault, describeError(error));
    return fault;
  }

  /** Polls until the condition holds. Time under a fault does not count. */
  async until(what: string, withinMs: number, condition: () => Promise<boolean>): Promise<void> {
    const { faults } = this.#surroundings;
    for (const since = performance.now(); !(await this.call(condition)); await setTimeout(300)) {
      assert.ok(faults.quietMsSince(since) < withinMs, `Waited ${withinMs / 1000} s with no fault until ${what}.`);
    }
  }

  async listed(): Promise<Map<string, string>> {
    const items = await Sandbox.list(this.sdk).nextItems();
    return new Map(items.map(({ sandboxId, state }) => [sandboxId, state]));
  }

  async stateOf({ sandbox }: Member): Promise<string | undefined> {
    return (await this.listed()).get(sandbox.sandboxId);
  }

  /** The sandboxes that the model lacks, if there are any. */
  async strangers(atMost: number): Promise<Sandbox[] | undefined> {
    const known = new Set([...this.members].map(({ sandbox }) => sandbox.sandboxId));
    const ids = [...(await this.listed()).keys()].filter((id) => !known.has(id));
    assert.ok(ids.length <= atMost, `Nobody asked for all of ${ids}.`);
    return ids.length > 0 ? Promise.all(ids.map((id) => Sandbox.connect(id, this.sdk))) : undefined;
  }

  /** `request` makes one sandbox. */
  async start(
    request: () => Promise<Sandbox>,
    model: Pick<Member, "contents" | "onTimeout" | "furnished">,
  ): Promise<Member> {
    await this.makeRoom(1);
    const sandbox = await this.change(request, async () => (await this.strangers(1))?.[0]);
    const member: Member = { ...model, sandbox, online: true, state: "running" };
    this.members.add(member);
    return member;
  }

  /** From `base` if there is no source. */
  async create(source?: Source): Promise<Member> {
    const onTimeout = this.random.pick(["kill", "pause"] as const);
    const options = { ...this.sdk, timeoutMs: LIFETIME_MS, lifecycle: { onTimeout } };
    const member = await this.start(() => Sandbox.create(source?.name ?? "base", options), {
      onTimeout,
      contents: source?.contents ?? new Map(),
      furnished: source?.isSnapshot ?? false,
    });
    if (!source) {
      await this.call(() => member.sandbox.files.write("/bin/busybox", new Blob([readFileSync("/bin/busybox")]), ROOT));
      await this.call(() => sh(member.sandbox, "chmod +x /bin/busybox"));
    }
    await this.verify(member);
    return member;
  }

  /** Any of its sandboxes, which is resumed or made if need be. */
  async running(): Promise<Member> {
    if (this.members.size === 0) return this.create();
    const member = this.random.pick([...this.members]);
    if (member.state === "paused") await this.resume(member);
    return member;
  }

  async resume(member: Member): Promise<void> {
    this.#surroundings.faults.noteChange();
    await this.call(() => member.sandbox.connect({ ...this.sdk, timeoutMs: LIFETIME_MS }));
    member.state = "running";
    await this.verify(member);
  }

  async kill(member: Member): Promise<void> {
    const isGone = async (): Promise<true | undefined> => ((await this.stateOf(member)) ? undefined : true);
    assert.equal(await this.change(() => member.sandbox.kill(this.sdk), isGone), true);
    this.forget(member);
  }

  forget(member: Member): void {
    this.members.delete(member);
    if (this.volume?.holder === member) this.volume.holder = undefined;
  }

  async makeRoom(count: number, spared?: Member): Promise<void> {
    while (this.members.size + count > SANDBOXES_MAX) {
      await this.kill(this.random.pick([...this.members].filter((member) => member !== spared)));
    }
  }

  async addSource(source: Source): Promise<void> {
    if (this.sources.size >= SOURCES_MAX) await this.deleteSource(this.random.pick([...this.sources]));
    this.sources.add(source);
  }

  async deleteSource(source: Source): Promise<void> {
    await this.call(() => Sandbox.deleteSnapshot(source.name, this.sdk));
    this.sources.delete(source);
  }

  /** With the volume's files, if it has that. */
  contentsOf(member: Member): Contents {
    return this.volume?.holder === member ? new Map([...member.contents, ...this.volume.contents]) : member.contents;
  }

  async verify(member: Member): Promise<void> {
    const { sandbox } = member;
    if (!member.furnished) {
      // A second one, after a repeat, finds the port taken.
      const serving = `busybox httpd -p ${PORT} -h ${MEMORY} >/dev/null 2>&1 </dev/null`;
      await this.call(() => sh(sandbox, `busybox mkdir -p ${DISK} ${MEMORY} && { ${serving}; true; }`));
      member.furnished = true;
    }
    assertSurvey(await this.call(() => survey(sandbox)), this.contentsOf(member), member.online);
  }

  ask(route: string, body?: unknown): ReturnType<typeof ask> {
    return ask(this.sdk, route, body);
  }
}
