import type { Attachment, BlockDaemon } from "@varve/ublk";
import type { Background } from "../async/background.ts";
import { blobsOf, type Content } from "../content.ts";
import { keys } from "../repository/documents.ts";
import type { Store } from "../store/store.ts";
import { sha256 } from "../store/transfers.ts";
import type { Range } from "../vmm/page-map.ts";
import { loadTrace } from "./traces.ts";

/** Has the block daemon get ahead of a starting VM, by what earlier starts read. A start never waits for this. */
export class Prefetcher {
  readonly #store: Store;
  readonly #daemon: BlockDaemon;
  readonly #background: Background;
  readonly #fetching = new Set<string>();

  constructor(store: Store, daemon: BlockDaemon, background: Background) {
    this.#store = store;
    this.#daemon = daemon;
    this.#background = background;
  }

  /** Has the daemon read one small object of a remote repository, so that no start pays for loading its client. */
  async connect(): Promise<void> {
    const { objects } = this.#store.repository;
    const header = (await objects.get(keys.header)) ?? Buffer.alloc(0);
    const location = objects.locate(keys.header, { digest: sha256(header), size: header.length });
    if (location.type !== "file") await this.#background.abandonable(this.#daemon.warm({ lowers: [location] }));
  }

  /** Brings what a start needs of remote layers into the disk cache. Starts of one snapshot share the work. */
  fetch(content: Content): void {
    const { blobs, transfers } = this.#store;
    const key = blobsOf(content).join();
    const [disk, memory] = [content.disk, content.memory?.layers ?? []].map((layers) =>
      layers.map((id) => blobs.locate(id)),
    );
    if (this.#fetching.has(key) || [...disk, ...memory].every(({ type }) => type === "file")) return;
    const warm = async (lowers: typeof disk, ranges: Range[]): Promise<void> => {
      if (ranges.length > 0 && lowers.some(({ type }) => type !== "file")) await this.#daemon.warm({ lowers, ranges });
    };
    this.#background.run("prefetch a snapshot", async () => {
      using cleanup = new DisposableStack();
      this.#fetching.add(key);
      cleanup.defer(() => this.#fetching.delete(key));
      cleanup.use(blobs.lease(blobsOf(content)));
      const [traces] = await Promise.all([
        Promise.all(content.traces.map((id) => loadTrace(this.#store, id))),
        content.memory && transfers.localFile(content.memory.state),
      ]);
      const memoryRanges = [
        ...traces.flatMap((trace) => trace.firstAnswer),
        ...traces.flatMap((trace) => trace.memory),
      ];
      const diskRanges = traces.flatMap((trace) => (content.memory ? trace.disk : [...trace.boot, ...trace.disk]));
      await this.#background.abandonable(Promise.all([warm(memory, memoryRanges), warm(disk, diskRanges)]));
    });
  }

  /** Fills a memory device's page cache for the agent's first answer, while the VMM is still starting. */
  preload({ traces: [templateTrace] }: Content, memory: Attachment): void {
    if (templateTrace === undefined) return;
    this.#background.run("preload a snapshot's memory", async () => {
      using _lease = this.#store.blobs.lease([templateTrace]);
      const { firstAnswer } = await loadTrace(this.#store, templateTrace);
      if (firstAnswer.length > 0) await this.#background.abandonable(this.#daemon.preload(memory.id, firstAnswer));
    });
  }
}
