import { CHUNK_SIZE } from "@varve/overlaybd/internal";
import { type RangeResponse, type RemoteBlob, TransientError } from "@varve/overlaybd/remote";
import type { Peer } from "./peer.ts";
import { STRIPE_BYTES } from "./protocol.ts";
import type { Subject, Swarm } from "./swarm.ts";

/** The cache asks for no more at once, unless it goes through a whole blob. */
const REQUEST_BYTES_MAX = 4 * 2 ** 20;
/** A peer that does not know the layer passes its turn to the next. */
const FETCHERS_MAX = 3;

/** Gives a check of the chunks from `first` to the end of their stripe, or `undefined` if their digests cannot be had. */
export type Checker = (first: number) => Promise<((bytes: Uint8Array) => boolean) | undefined>;

/** A blob whose bytes come from peers, verified, and from its origin where no peer gives them. */
export class PeerBlob implements RemoteBlob {
  readonly id: string;
  readonly name: string;
  readonly server: string;
  readonly size: number;
  readonly #origin: RemoteBlob;
  readonly #swarm: Swarm;
  readonly #subject: Subject;
  readonly #checker: Checker;
  #originIgnoresRanges = false;

  constructor(origin: RemoteBlob, swarm: Swarm, subject: Subject, checker: Checker) {
    this.id = origin.id;
    this.name = origin.name;
    this.server = origin.server;
    this.size = origin.size;
    this.#origin = origin;
    this.#swarm = swarm;
    this.#subject = subject;
    this.#checker = checker;
  }

  async request(position: number, length: number, signal: AbortSignal): Promise<RangeResponse> {
    if (this.#swarm.isEmpty || this.#originIgnoresRanges || length > REQUEST_BYTES_MAX) {
      return this.#origin.request(position, length, signal);
    }
    const parts: Promise<Iterable<Uint8Array> | AsyncIterable<Uint8Array>>[] = [];
    for (let start = position; start < position + length; ) {
      const end = Math.min(position + length, start - (start % STRIPE_BYTES) + STRIPE_BYTES);
      const part = this.#part(start, end, signal);
      // After one part's failure nobody waits for the later ones.
      part.catch(() => undefined);
      parts.push(part);
      start = end;
    }
    async function* body(): AsyncGenerator<Uint8Array> {
      for (const part of parts) yield* await part;
    }
    return { whole: false, body: body() };
  }

  async #part(start: number, end: number, signal: AbortSignal): Promise<Uint8Array[] | AsyncIterable<Uint8Array>> {
    const first = Math.floor(start / CHUNK_SIZE);
    const chunks = await this.#fromPeers(first, Math.ceil(end / CHUNK_SIZE) - first);
    if (chunks) return [chunks.subarray(start - first * CHUNK_SIZE, end - first * CHUNK_SIZE)];
    signal.throwIfAborted();
    const { whole, body } = await this.#origin.request(start, end - start, signal);
    if (!whole || end - start === this.size) return exactly(body, end - start);
    // The next attempt goes straight there, and the cache makes the most of one download.
    this.#originIgnoresRanges = true;
    throw new TransientError("the server ignores ranges");
  }

  async #fromPeers(first: number, count: number): Promise<Buffer | undefined> {
    const [swarm, subject] = [this.#swarm, this.#subject];
    const length = Math.min(count * CHUNK_SIZE, this.size - first * CHUNK_SIZE);
    const from = async (peer: Peer, ask: "read" | "fetch"): Promise<Buffer | undefined> => {
      const matches = await this.#checker(first);
      const request = { ask, layer: subject.layer, part: subject.part, first, count };
      const bytes = matches && (await peer.ask(request, length));
      if (!bytes) return undefined;
      if (!matches(bytes)) return void peer.distrust();
      swarm.statistics.peerBytes += length;
      return bytes;
    };
    const holder = await swarm.holder(subject, first, count);
    const held = holder && (await from(holder, "read"));
    if (held) return held;
    for (const fetcher of swarm.fetchers(subject, first).take(FETCHERS_MAX)) {
      using _waiting = swarm.delegate(subject, first);
      const fetched = await from(fetcher, "fetch");
      if (fetched) return fetched;
    }
    return undefined;
  }
}

/** Parts are laid end to end, so one of another length would shift those after it. */
async function* exactly(body: AsyncIterable<Uint8Array>, length: number): AsyncGenerator<Uint8Array> {
  let left = length;
  for await (const piece of body) {
    yield piece.subarray(0, left);
    left -= piece.length;
    if (left < 0) return;
  }
  if (left > 0) throw new TransientError("the answer was short");
}
