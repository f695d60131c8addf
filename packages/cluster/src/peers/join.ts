import type { IncomingMessage, ServerResponse } from "node:http";
import type { PeerStatistics } from "@varve/oci-lazy";
import type { Runtime } from "@varve/runtime";
import { Background } from "@varve/runtime/internal";
import type { Logger } from "pino";
import { type ClusterAccess, TOKEN_HEADER } from "../access.ts";
import type { Etcd } from "../etcd/etcd.ts";
import { Mirror } from "../etcd/mirror.ts";
import { EtcdFellows } from "../once/fellows.ts";
import { NODES } from "../records.ts";
import { peerHandler } from "./serve.ts";

/** A block daemon that was replaced is without peers for this long at most. */
const REMINDER_MS = 5000;

export interface PeersOptions {
  readonly runtime: Runtime;
  readonly etcd: Etcd;
  readonly access: ClusterAccess;
  readonly nodeId: string;
  readonly logger: Logger;
}

export interface Peers extends AsyncDisposable {
  /** Takes a request if it is a peer's, and says whether it did. */
  handle(request: IncomingMessage, response: ServerResponse): boolean;
}

/** Has a node share its cache, its conversions and its builds with the others. Call it before any template is made. */
export function joinPeers({ runtime, etcd, access, nodeId, logger }: PeersOptions): Peers {
  const { layers } = runtime.snapshots;
  const handle = peerHandler(access, (layer, question) => layers.answerPeer(layer, question));
  const parts = new AsyncDisposableStack();
  const background = parts.use(new Background(logger));
  parts.use(new EtcdFellows(etcd, runtime.builds, access, nodeId));
  let statistics: PeerStatistics | undefined;
  let isDue = false;

  const tell = async (): Promise<void> => {
    isDue = false;
    // Until etcd has answered, the daemon's list from before a restart is the better one.
    if (!nodes.listed) return;
    const peers = [...nodes.values.values()].map(({ id, url }) => ({ id, url }));
    const settings = { self: nodeId, peers, headers: { [TOKEN_HEADER]: access.token }, ca: access.ca };
    const forgeries = statistics?.forgeries ?? 0;
    statistics = await background.abandonable(layers.setPeers(settings));
    if (statistics && statistics.forgeries > forgeries)
      logger.warn("A peer sent chunks that did not match their digests. They were fetched elsewhere.");
  };
  const onChange = (): void => {
    if (!isDue) background.run("tell the block daemon of its peers", () => background.sleep(0).then(tell));
    isDue = true;
  };
  const nodes = parts.use(new Mirror(etcd, NODES, { onChange }));
  background.every(REMINDER_MS, "tell the block daemon of its peers", tell);
  return { handle, [Symbol.asyncDispose]: () => parts.disposeAsync() };
}
