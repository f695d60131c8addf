import { hash } from "node:crypto";
import { LRUCache } from "lru-cache";
import { Peer, type PeerContext } from "./peer.ts";
import {
  type PeerLayer,
  type PeerQuestion,
  type PeerSettings,
  type PeerStatistics,
  REGION_CHUNKS,
  STRIPE_CHUNKS,
} from "./protocol.ts";

/** How many nodes share the fetching of one layer, and are asked what they have of it. */
const CIRCLE_SIZE = 16;
const CIRCLES_MAX = 1024;
const SURVEYS_MAX = 256;
const SURVEY_MS = 30_000;
const CONNECT_MS = 3000;

/** A layer or its table, as peers name it. */
export interface Subject {
  /** The same on every node. */
  readonly key: string;
  readonly layer: PeerLayer;
  readonly part: PeerQuestion["part"];
}

type Survey = readonly { readonly peer: Peer; readonly bits: Buffer | undefined }[];

/** Rendezvous hashing: all nodes agree on the order, and one that joins or leaves moves only its own share. */
function ranked(ids: readonly string[], key: string): string[] {
  const scored = ids.map((id) => ({ id, score: hash("sha256", `${key} ${id}`) }));
  return scored.sort((a, b) => (a.score < b.score ? -1 : 1)).map(({ id }) => id);
}

/** The other nodes, and which of them to ask for what. */
export class Swarm implements AsyncDisposable {
  readonly statistics: PeerStatistics = { peerBytes: 0, originBytes: 0, servedBytes: 0, failures: 0, forgeries: 0 };
  readonly #circles = new LRUCache<string, string[]>({ max: CIRCLES_MAX });
  readonly #surveys = new LRUCache<string, Promise<Survey>>({ max: SURVEYS_MAX, ttl: SURVEY_MS });
  readonly #delegated = new Map<string, number>();
  #peers = new Map<string, Peer>();
  #context: PeerContext | undefined;

  get isEmpty(): boolean {
    return this.#peers.size === 0;
  }

  /** Peers that stay keep their record of failures. */
  configure({ peers, ...settings }: PeerSettings): void {
    let context = this.#context;
    if (!context || JSON.stringify(context.settings) !== JSON.stringify(settings)) {
      void this[Symbol.asyncDispose]();
      const connect = { ca: settings.ca, timeout: CONNECT_MS };
      const dispatcher = import("undici").then(({ Agent }) => new Agent({ connect }));
      context = this.#context = { settings, dispatcher, statistics: this.statistics };
    }
    const before = this.#peers;
    this.#peers = new Map();
    for (const { id, url } of peers) {
      const known = before.get(id);
      if (id !== settings.self) this.#peers.set(id, known?.url === url ? known : new Peer(id, url, context));
    }
    if (before.size === this.#peers.size && before.values().every((peer) => this.#peers.get(peer.id) === peer)) return;
    this.#circles.clear();
    this.#surveys.clear();
  }

  /** A peer that lately had all these chunks of one stripe. */
  async holder(subject: Subject, first: number, count: number): Promise<Peer | undefined> {
    const start = first - (first % REGION_CHUNKS);
    const places = Array.from({ length: count }, (_, at) => first - start + at);
    const holders = (await this.#survey(subject, start)).filter(
      ({ peer, bits }) => bits && places.every((at) => bits[at >> 3] & (1 << (at & 7))) && peer.isUsable(),
    );
    return holders[Math.floor(first / STRIPE_CHUNKS) % holders.length]?.peer;
  }

  /** The peers that come before this node in the line of those who fetch a chunk's stripe for the others. */
  *fetchers(subject: Subject, chunk: number): Generator<Peer> {
    for (const id of ranked(this.#circle(subject), stripeOf(subject, chunk))) {
      const peer = this.#peers.get(id);
      if (!peer) return;
      if (peer.isUsable() && performance.now() >= peer.fetchesFrom) yield peer;
    }
  }

  /** Notes that this node waits for a peer to fetch a chunk's stripe. */
  delegate(subject: Subject, chunk: number): Disposable {
    const stripe = stripeOf(subject, chunk);
    const add = (change: number): void => {
      const count = (this.#delegated.get(stripe) ?? 0) + change;
      if (count > 0) this.#delegated.set(stripe, count);
      else this.#delegated.delete(stripe);
    };
    add(1);
    return { [Symbol.dispose]: () => add(-1) };
  }

  /** Such a stripe is not fetched for others, or two nodes with different lists of peers could wait for each other. */
  isDelegated(subject: Subject, chunk: number): boolean {
    return this.#delegated.has(stripeOf(subject, chunk));
  }

  async [Symbol.asyncDispose](): Promise<void> {
    const dispatcher = this.#context?.dispatcher;
    this.#context = undefined;
    this.#peers = new Map();
    await (await dispatcher)?.destroy();
  }

  #circle({ layer: { digest } }: Subject): string[] {
    const self = this.#context?.settings.self ?? "";
    const circle = this.#circles.get(digest) ?? ranked([self, ...this.#peers.keys()], digest).slice(0, CIRCLE_SIZE);
    this.#circles.set(digest, circle);
    return circle;
  }

  #survey(subject: Subject, first: number): Promise<Survey> {
    const key = `${subject.key} ${first}`;
    const known = this.#surveys.get(key);
    if (known) return known;
    const request = { ask: "has", layer: subject.layer, part: subject.part, first, count: REGION_CHUNKS } as const;
    const peers = this.#circle(subject).flatMap((id) => this.#peers.get(id) ?? []);
    const survey = Promise.all(
      peers
        .filter((peer) => peer.isUsable())
        .map(async (peer) => ({ peer, bits: await peer.ask(request, REGION_CHUNKS / 8) })),
    );
    this.#surveys.set(key, survey);
    return survey;
  }
}

const stripeOf = ({ key }: Subject, chunk: number): string => `${key} ${Math.floor(chunk / STRIPE_CHUNKS)}`;
