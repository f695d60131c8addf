import { join, resolve } from "node:path";
import { type Logger, pino } from "pino";
import { Ownership } from "../cluster/ownership.ts";
import type { DataDirectory } from "../host/data-directory.ts";
import { newId } from "../ids.ts";
import { openObjectStore, Repository } from "../repository/repository.ts";
import { BlobSweeper } from "./blob-sweeper.ts";
import { Blobs } from "./blobs.ts";
import { Checkouts } from "./checkouts.ts";
import { Database } from "./database.ts";
import { SandboxLogs } from "./logs.ts";
import { MachineRecords } from "./machine-records.ts";
import { Removals } from "./removals.ts";
import { SandboxRecords } from "./sandbox-records.ts";
import { Snapshots } from "./snapshots.ts";
import { Transfers } from "./transfers.ts";

/** A data directory's records and files, and the repository behind them. */
export interface Store {
  readonly directory: DataDirectory;
  readonly database: Database;
  readonly repository: Repository;
  /** Whether other servers may write to the repository. */
  readonly shared: boolean;
  readonly removals: Removals;
  readonly blobs: Blobs;
  readonly transfers: Transfers;
  readonly sweeper: BlobSweeper;
  readonly snapshots: Snapshots;
  readonly sandboxes: SandboxRecords;
  readonly logs: SandboxLogs;
  readonly machines: MachineRecords;
  readonly checkouts: Checkouts;
  readonly ownership: Ownership;
}

/** Without `address`, it takes the repository that the directory had last, or one inside it. */
export async function openStore(
  directory: DataDirectory,
  address: string | undefined,
  cleanup: AsyncDisposableStack,
  {
    clustered = false,
    logger = pino({ enabled: false }),
  }: { readonly clustered?: boolean; readonly logger?: Logger } = {},
): Promise<Store> {
  const database = cleanup.use(new Database(directory.records));
  const named = address === undefined || address.includes("://") ? address : resolve(address);
  const chosen = named ?? database.meta("repository");
  const serverId = database.meta("serverId") ?? newId();
  const objects = cleanup.use(await openObjectStore(chosen ?? directory.defaultRepository, serverId));
  const knownId = database.get("select 1 from blobs where stored") ? database.meta("repositoryId") : undefined;
  const repositoryId = knownId ?? (await Repository.identify(objects));
  const repository = new Repository(objects, repositoryId, serverId);
  // An outage must not keep a server from adopting its sandboxes, so a repository that it knows is checked later.
  if (knownId && chosen !== database.meta("repository")) await repository.checkIdentity();
  database.transaction(() => {
    if (chosen !== undefined) database.setMeta("repository", chosen);
    database.setMeta("repositoryId", repository.id);
    database.setMeta("serverId", repository.serverId);
  });
  await database.sync();

  const removals = new Removals(database, repository);
  const blobs = new Blobs(database, objects, directory.blobs);
  const parts = { database, repository, removals, blobs };
  const records = { snapshots: new Snapshots(database, blobs, removals), sandboxes: new SandboxRecords(database) };
  const ownership = new Ownership({ database, ...records }, clustered);
  removals.isAnothers = (sandboxId, pauseId) => ownership.isAnothers(sandboxId, pauseId);
  return {
    ...parts,
    ...records,
    directory,
    shared: chosen !== undefined,
    transfers: new Transfers({ ...parts, scratch: directory.scratch }),
    sweeper: new BlobSweeper(parts),
    ownership,
    logs: cleanup.use(new SandboxLogs(join(directory.root, "logs.sqlite"), logger)),
    machines: new MachineRecords(database, blobs),
    checkouts: new Checkouts(database, blobs),
  };
}
