import { randomUUID } from "node:crypto";
import { resolve } from "node:path";
import type { LayerLocation, PeerQuestion, PeerSettings, PeerStatistics } from "@varve/oci-lazy";
import { Link } from "./control/link.ts";
import type {
  Attachment,
  AttachRequest,
  ByteRange,
  DaemonOptions,
  LayerReplacement,
  Snapshot,
  Statistics,
  Trace,
  WarmRequest,
} from "./devices.ts";
import { refreshSize } from "./fuse/mount.ts";
import { Preloader } from "./preloader.ts";

function absolute(location: LayerLocation): LayerLocation {
  return location.type === "file" ? { ...location, path: resolve(location.path) } : location;
}

const isFuseFile = ({ frontEnd, kind }: Attachment): boolean => frontEnd === "fuse" && kind !== "drive";

/**
 * The client of one directory's block daemon. While a client is open it starts a dead daemon again; calls wait for that,
 * and take effect once. Failures are `DeviceError`s.
 */
export class BlockDaemon implements AsyncDisposable {
  readonly #link: Link;
  readonly #preloader = new Preloader();

  private constructor(link: Link) {
    this.#link = link;
  }

  /** Connects to the directory's daemon, or starts one that outlives this process. */
  static async start(options: DaemonOptions): Promise<BlockDaemon> {
    return new BlockDaemon(await Link.open({ ...options, directory: resolve(options.directory) }));
  }

  /** Local lowers must stay at their paths until the detach, because a daemon that recovers opens them again. */
  async attach(request: AttachRequest): Promise<Attachment> {
    const upper = request.upper && resolve(request.upper);
    const lowers = request.lowers.map(absolute);
    const attachment = await this.#link.call("attach", { ...request, lowers, upper, id: randomUUID() });
    if (isFuseFile(attachment)) await refreshSize(attachment.path);
    return attachment;
  }

  /** A device's last attachment fails with `DEVICE_BUSY` while it is in use. The upper's directory stays, unsynced. */
  detach(id: string): Promise<void> {
    this.#preloader.stop(id);
    return this.#link.call("detach", { id });
  }

  list(): Promise<Attachment[]> {
    return this.#link.call("list", {});
  }

  /**
   * Seals what was written so far into a layer at `path`, on the upper's file system, and restacks while I/O runs. It
   * returns before any sync: the next `flush` makes the layer durable.
   */
  snapshot(id: string, options: { readonly path: string }): Promise<Snapshot> {
    return this.#link.call("snapshot", { id, path: resolve(options.path), operation: randomUUID() });
  }

  /** Makes every acknowledged write and every snapshot durable, even while flushes are deferred. */
  flush(id: string): Promise<void> {
    return this.#link.call("flush", { id });
  }

  /**
   * While on, the device's pending and new flush requests succeed at once, and stay owed to the next real flush.
   * It goes off by itself when this client or the daemon dies.
   */
  deferFlushes(id: string, on: boolean): Promise<void> {
    return this.#link.call("deferFlushes", { id, on });
  }

  /**
   * Enlarges a writable disk to `size` bytes. Before Linux 6.16, a ublk device in use fails with `DEVICE_BUSY`, and an
   * unused one is made anew: under its old path, unless another device takes that first.
   */
  async grow(id: string, size: number): Promise<Attachment> {
    const attachment = await this.#link.call("grow", { id, size });
    if (isFuseFile(attachment)) await refreshSize(attachment.path);
    return attachment;
  }

  /** Swaps a run of a disk's lowers for their merge while I/O runs. Afterwards this attachment needs none of the run. */
  replaceLowers(id: string, { run, merged }: LayerReplacement): Promise<void> {
    return this.#link.call("replaceLowers", { id, run: run.map(absolute), merged: absolute(merged) });
  }

  /** Starts to record which parts of its lowers the device reads. */
  startTrace(id: string): Promise<void> {
    return this.#link.call("startTrace", { id });
  }

  /** Ends the recording. One that the daemon's death cut short is lost, and fails with `DEVICE_BAD_REQUEST`. */
  async finishTrace(id: string): Promise<Trace> {
    const { trace, ranges } = await this.#link.call("finishTrace", { id });
    return { trace: Buffer.from(trace, "base64"), ranges };
  }

  /**
   * Fetches remote layers into the cache, behind the devices' own reads, and resolves when they are there. To prefetch
   * for a start, call it with the trace beside `attach` and don't wait.
   */
  warm(request: WarmRequest): Promise<void> {
    const trace = request.trace && Buffer.from(request.trace).toString("base64");
    return this.#link.call("warm", { ...request, lowers: request.lowers.map(absolute), trace });
  }

  /**
   * Brings ranges of a memory device into its page cache, in order and a few at a time, so that its users' own reads
   * hardly wait. Remote ranges are first fetched as for `warm`. Only a device's first call does anything, and a detach
   * ends it with success. A trace counts these reads too.
   */
  preload(id: string, ranges: readonly ByteRange[]): Promise<void> {
    return this.#preloader.load(id, ranges, this.#link.call("preparePreload", { id, ranges }));
  }

  /** Has the daemon read from these peers before the origins, until it ends. Gives what it has moved so far. */
  async setPeers(settings: PeerSettings): Promise<PeerStatistics | undefined> {
    return (await this.#link.call("setPeers", settings)) ?? undefined;
  }

  /** Gives `undefined` to decline. The location must come from the caller's own records, and never from the peer. */
  async answerPeer(location: LayerLocation, question: PeerQuestion): Promise<Buffer | undefined> {
    const answer = await this.#link.call("answerPeer", { location, question });
    return answer === null ? undefined : Buffer.from(answer, "base64");
  }

  /** About how many bytes of each remote layer are in the cache, for up to 4,096 of them. */
  cachedBytes(layers: readonly LayerLocation[]): Promise<number[]> {
    return this.#link.call("cachedBytes", { layers });
  }

  statistics(): Promise<Statistics> {
    return this.#link.call("statistics", {});
  }

  /** Hands the devices to a new daemon that runs this client's release. Their users see a pause. */
  upgrade(): Promise<void> {
    return this.#link.restart();
  }

  /** Removes every device, in use or not, and ends the daemon and its keeper. */
  shutdown(): Promise<void> {
    return this.#link.shutdown();
  }

  /** Closes the connection. The daemon and its devices go on. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.#link.close();
  }
}
