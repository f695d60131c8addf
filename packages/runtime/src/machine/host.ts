import type { BlockDaemon } from "@varve/ublk";
import type { Logger } from "pino";
import type { Background } from "../async/background.ts";
import type { Capacity } from "../density/capacity.ts";
import type { BootFiles } from "../host/boot-files.ts";
import type { OperationMetrics } from "../metrics/operations.ts";
import type { Network } from "../network/network.ts";
import type { Compactor } from "../snapshots/compactor.ts";
import type { Store } from "../store/store.ts";
import type { Vmm } from "../vmm/vmm.ts";
import type { Prefetcher } from "./prefetcher.ts";

/** What every machine of a server stands on. */
export interface Host {
  readonly store: Store;
  readonly daemon: BlockDaemon;
  readonly vmm: Vmm;
  readonly capacity: Capacity;
  readonly network: Network;
  readonly compactor: Compactor;
  readonly prefetcher: Prefetcher;
  readonly background: Background;
  readonly operations: OperationMetrics;
  readonly logger: Logger;
  bootFiles(): Promise<BootFiles>;
}
