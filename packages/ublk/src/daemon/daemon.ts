import { execFile } from "node:child_process";
import { hash } from "node:crypto";
import { existsSync, fstatSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { codeOf } from "@varve/native/portable";
import { LayerOpener } from "@varve/oci-lazy";
import { ChunkCache } from "@varve/overlaybd/remote";
import type { Logger } from "pino";
import { SOCKET_NAME, socketAddress } from "../control/protocol.ts";
import type { Settings } from "../control/settings.ts";
import { DEVICES_MAX } from "../limits.ts";
import { Arena } from "../serving/arena.ts";
import { CONTROL_DEVICE } from "../ublk/driver.ts";
import { Catalog } from "./catalog.ts";
import { Fleet } from "./fleet.ts";
import { createHandlers } from "./handlers.ts";
import { Keeper } from "./keeper.ts";
import { Mounts } from "./mounts.ts";
import type { AttachmentRecord, Records } from "./records.ts";
import { ControlServer } from "./server.ts";
import type { DeviceWorker } from "./workers.ts";

/** A daemon with no device and no client ends after this long, or twice as long. */
const IDLE_CHECK_MS = 1500;

export interface DaemonContext {
  readonly directory: string;
  /** Locked. */
  readonly directoryFd: number;
  readonly settings: Settings;
  readonly records: Records;
  readonly survivors: readonly AttachmentRecord[];
  readonly workers: readonly DeviceWorker[];
  readonly log: Logger;
}

/** Ends the process without waiting for its threads. All that matters is already in files, or with the keeper. */
export function die(): void {
  process.kill(process.pid, "SIGKILL");
}

function configureWorkers(
  { directoryFd, survivors, workers, log }: DaemonContext,
  keeper: Keeper,
  opener: LayerOpener,
) {
  const { dev, ino } = fstatSync(directoryFd, { bigint: true });
  const owner = hash("sha256", `varve ${dev} ${ino}`, "buffer").readBigUInt64LE();
  for (const [index, worker] of workers.entries()) {
    const arenaFd = keeper.get(`arena ${index}`) ?? keeper.keep(`arena ${index}`, Arena.createFile());
    const serials = survivors.filter(({ device }) => device.worker === index).map(({ device }) => device.serial);
    worker.configure({ arenaFd, survivors: serials, owner, cache: opener.link() }, log);
  }
}

/** Gives the reason why ublk cannot be used, if there is one. */
async function checkUblk(worker: DeviceWorker, survivors: readonly AttachmentRecord[]): Promise<Error | undefined> {
  // Distributions ship the driver as a module that nothing loads. If this fails, the check says what is missing.
  if (!existsSync(CONTROL_DEVICE))
    await promisify(execFile)("modprobe", ["ublk_drv", `ublks_max=${2 * DEVICES_MAX}`]).catch(() => {});
  const recorded = survivors.flatMap(({ device }) => device.ublkId ?? []);
  return worker.host("checkUblk", recorded).then(
    () => undefined,
    (error: Error) => (codeOf(error) === "DEVICE_LIMIT" ? undefined : error),
  );
}

/** Takes back a dead daemon's devices, and resolves when the control socket listens. */
export async function startDaemon(context: DaemonContext): Promise<void> {
  const { directory, directoryFd, settings, records, survivors, workers, log } = context;
  const cache = await ChunkCache.open({ directory: join(directory, "cache"), limitBytes: settings.cacheBytes });
  const opener = new LayerOpener(cache);
  const keeper = await Keeper.open(directory, directoryFd, log);
  configureWorkers(context, keeper, opener);
  const mounts = new Mounts(directory, keeper);
  await mounts.sweep(survivors.flatMap(({ device }) => (device.bay ? [] : device.path)));
  const catalog = new Catalog(opener, mounts.directory, (err) => log.error({ err }, "cannot close a layer"));
  const ublkProblem = await checkUblk(workers[0], survivors);
  const fleet = new Fleet({ catalog, mounts, records, log, workers, activeWorkers: settings.workers, ublkProblem });
  await fleet.recover(survivors);
  // Either call also waits for the worker to start, which the first attach would otherwise.
  await Promise.all(workers.map((worker) => worker.host(ublkProblem ? "statistics" : "fillPool")));

  let shuttingDown: Promise<void> | undefined;
  const removeEverything = async (): Promise<void> => {
    server.stopListening();
    await fleet.close();
    await Promise.allSettled([...workers.map((worker) => worker.host("close")), cache[Symbol.asyncDispose]()]);
    keeper[Symbol.dispose]();
    server.announceShutdown();
    log.info("shut down");
    setImmediate(die);
  };
  const shutdown = (): Promise<void> => (shuttingDown ??= removeEverything());
  const frontEnds = ublkProblem ? (["fuse"] as const) : (["ublk", "fuse"] as const);
  const exit = (): void => void setImmediate(die);
  const server = new ControlServer(
    createHandlers({ fleet, catalog, cache, opener, settings, frontEnds, exit, shutdown }),
    log,
  );
  await server.listen(socketAddress(directoryFd, SOCKET_NAME));

  let wasIdle = false;
  setInterval(() => {
    const idle = fleet.idle && server.clients === 0;
    if (idle && wasIdle) shutdown();
    wasIdle = idle;
  }, IDLE_CHECK_MS);
  log.info(
    { frontEnds, workers: settings.workers, recovered: survivors.length, ublk: ublkProblem?.message },
    "listening",
  );
}
