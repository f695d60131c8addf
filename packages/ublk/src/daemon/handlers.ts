import type { LayerOpener } from "@varve/oci-lazy";
import type { ChunkCache } from "@varve/overlaybd/remote";
import { PROTOCOL_VERSION } from "../control/protocol.ts";
import { RELEASE } from "../control/release.ts";
import type { Settings } from "../control/settings.ts";
import type { FrontEnd, WarmRequest } from "../devices.ts";
import { DeviceError } from "../errors.ts";
import type { Catalog } from "./catalog.ts";
import type { Device } from "./device.ts";
import type { Fleet } from "./fleet.ts";
import type { Handlers } from "./server.ts";

interface Parts {
  readonly fleet: Fleet;
  readonly catalog: Catalog;
  readonly cache: ChunkCache;
  readonly opener: LayerOpener;
  readonly settings: Settings;
  readonly frontEnds: readonly FrontEnd[];
  /** Ends the process soon, as a crash would. */
  exit(): void;
  shutdown(): Promise<void>;
}

/** What each method of the control protocol does. */
export function createHandlers({
  fleet,
  catalog,
  cache,
  opener,
  settings,
  frontEnds,
  exit,
  shutdown,
}: Parts): Handlers {
  const { cacheBytes, workers } = settings;
  const preloaded = new WeakSet<Device>();
  const warm = async ({ attachment, ...request }: WarmRequest, gone: AbortSignal): Promise<void> => {
    const signal = AbortSignal.any(attachment === undefined ? [gone] : [gone, fleet.detachedSignal(attachment)]);
    try {
      await catalog.warm(request, signal);
    } catch (error) {
      if (!signal.aborted) throw error;
    }
  };
  return {
    hello: () => ({ pid: process.pid, version: PROTOCOL_VERSION, release: RELEASE, cacheBytes, workers }),
    exit,
    shutdown,
    attach: (request) => fleet.attach(request),
    detach: ({ id }) => fleet.detach(id),
    list: () => fleet.list(),
    snapshot: ({ id, path, operation }) => fleet.device(id).snapshot(id, path, operation),
    grow: ({ id, size }) => fleet.device(id).grow(id, size),
    replaceLowers: ({ id, ...replacement }) => fleet.device(id).replaceLowers(id, replacement),
    deferFlushes: ({ id, on }, gone) => fleet.device(id).deferFlushes(on, gone),
    flush({ id }) {
      const { worker, record } = fleet.device(id);
      return worker.device(record.serial, "flush");
    },
    startTrace({ id }) {
      const { worker, record } = fleet.device(id);
      return worker.device(record.serial, "startTrace");
    },
    async finishTrace({ id }) {
      const { worker, record } = fleet.device(id);
      const { trace, ranges } = await worker.device(record.serial, "finishTrace");
      return { trace: Buffer.from(trace).toString("base64"), ranges };
    },
    warm: ({ trace, ...request }, gone) =>
      warm({ ...request, trace: trace === undefined ? trace : Buffer.from(trace, "base64") }, gone),
    async preparePreload({ id, ranges }, gone) {
      const detached = fleet.detachedSignal(id);
      if (detached.aborted) return null;
      const device = fleet.device(id);
      const { kind, lowers, path, size } = device.record;
      if (kind !== "memory")
        throw new DeviceError("DEVICE_BAD_REQUEST", `${path} is a ${kind}, and only memory is cached.`);
      if (preloaded.has(device)) return null;
      preloaded.add(device);
      await warm({ lowers, ranges, attachment: id }, gone);
      return detached.aborted ? null : { path, size };
    },
    setPeers(peers) {
      opener.setPeers(peers);
      return opener.peerStatistics ?? null;
    },
    answerPeer: async ({ location, question }) =>
      (await opener.answerPeer(location, question))?.toString("base64") ?? null,
    cachedBytes: ({ layers }) => opener.cachedBytes(layers),
    async statistics() {
      const [devices, totals] = await Promise.all([fleet.statistics(), fleet.totals()]);
      const { usedBytes, limitBytes } = cache;
      const { openLayers } = catalog;
      const residentBytes = process.memoryUsage.rss();
      return {
        pid: process.pid,
        startedAt: Math.round(performance.timeOrigin),
        residentBytes,
        workers,
        openLayers,
        frontEnds,
        cache: { usedBytes, limitBytes, counts: cache.counts() },
        peers: opener.peerStatistics,
        devices,
        totals,
      };
    },
  };
}
