import { allOrFirstFailure } from "../async/settle.ts";
import type { Shape } from "../builds/image-content.ts";
import { blobsOf } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import { newId, newToken } from "../ids.ts";
import { type NewDrive, withDrives } from "../machine/drives.ts";
import type { Host } from "../machine/host.ts";
import type { WarmPools } from "../machine/pool.ts";
import type { StageTimer } from "../metrics/operations.ts";
import type { Settings } from "../model.ts";
import { type Catalog, snapshotNotFound } from "../snapshots/catalog.ts";
import { DEFAULT_TEAM } from "../snapshots/details.ts";
import type { Templates } from "../snapshots/templates.ts";
import { templateIdOf } from "../store/names.ts";
import type { SandboxRecord } from "../store/sandbox-records.ts";
import type { VolumeMount } from "../volumes/mounts.ts";
import type { Transitions } from "./transitions.ts";

type Chosen =
  | "team"
  | "metadata"
  | "env"
  | "onTimeout"
  | "onNodeLoss"
  | "wakeOnTraffic"
  | "retentionMs"
  | "network"
  | "bandwidth"
  | "diskLimits"
  | "maskRequestHost"
  | "httpsPorts"
  | "extensionParams"
  | "request";

/** What every new sandbox may be given. */
export interface SandboxOptions extends Readonly<Partial<Pick<Settings, Chosen>>> {
  readonly timeoutMs: number;
  readonly volumeMounts?: readonly VolumeMount[];
  /** Whether it gets an access token, and a traffic token. */
  readonly secure?: boolean;
  readonly privateTraffic?: boolean;
  /** Gives up a start that is still waiting for its turn. */
  readonly signal?: AbortSignal;
}

export interface CreateRequest extends SandboxOptions {
  /** The ID or name of a template or a snapshot. */
  readonly template: string;
}

export interface ImageDrive {
  readonly name: string;
  readonly image: string;
  readonly path: string;
  readonly subPath?: string;
  readonly readOnly: boolean;
  readonly diskMiB?: number;
}

export interface ColdRequest extends SandboxOptions, Shape {
  readonly image: string;
  readonly drives?: readonly ImageDrive[];
  /** For the kernel's command line. */
  readonly bootArguments?: readonly string[];
  /** Only registries are read, and without the server's logins. */
  readonly anonymous?: boolean;
}

export interface CreationParts {
  readonly host: Host;
  readonly transitions: Transitions;
  readonly catalog: Catalog;
  readonly pools: WarmPools;
  readonly templates: Templates;
  /** The beginnings that a request's boot arguments may have. */
  readonly bootArgumentPrefixes: readonly string[];
}

function settingsOf(options: SandboxOptions, origin: Pick<Settings, "templateId" | "templateName">): Settings {
  const { network, bandwidth, diskLimits, maskRequestHost, httpsPorts, extensionParams, request } = options;
  return {
    ...origin,
    team: options.team ?? DEFAULT_TEAM,
    metadata: { ...options.metadata },
    env: { ...options.env },
    accessToken: options.secure === false ? undefined : newToken(),
    trafficToken: options.privateTraffic ? newToken() : undefined,
    onTimeout: options.onTimeout ?? "kill",
    onNodeLoss: options.onNodeLoss,
    retentionMs: options.retentionMs,
    wakeOnTraffic: options.wakeOnTraffic ?? false,
    network,
    bandwidth,
    diskLimits,
    maskRequestHost,
    httpsPorts,
    extensionParams,
    request,
  };
}

export async function createFromSnapshot(
  parts: CreationParts,
  request: CreateRequest,
  timed: StageTimer,
): Promise<SandboxRecord> {
  const { host, catalog, pools, templates, transitions } = parts;
  const { blobs, transfers, snapshots } = host.store;
  host.background.signal.throwIfAborted();
  const { id } = await timed("template", () => templates.obtain(request.template));
  const snapshot = snapshots.get(id);
  if (!snapshot) throw snapshotNotFound(request.template);
  const { content } = snapshot;
  const [templateName] = snapshots.namesOf(id);
  const templateId = snapshot.kind === "template" && templateName ? templateIdOf(templateName) : id;
  const settings = settingsOf(request, { templateId, templateName });
  using _lease = blobs.lease(blobsOf(content));
  if (!(await transfers.holdSnapshot(snapshot, host.background.signal))) {
    await host.store.repository.checkIdentity();
    snapshots.forget(id);
    throw snapshotNotFound(request.template);
  }
  catalog.markUsed(snapshot);
  const { timeoutMs, volumeMounts, signal } = request;
  return await transitions.create({
    content,
    settings,
    timeoutMs,
    volumeMounts,
    signal,
    timed,
    takeWarm: () => pools.take(id),
  });
}

function checkBootArguments(given: readonly string[], prefixes: readonly string[]): void {
  const refused = given.find((text) => !/^[\w.,:=/+-]+$/.test(text) || !prefixes.some((one) => text.startsWith(one)));
  if (refused === undefined) return;
  const allowed = prefixes.length > 0 ? `only those that start with ${prefixes.join(", ")}` : "none";
  throw new RuntimeError(
    "BAD_REQUEST",
    `The boot argument ${JSON.stringify(refused.slice(0, 100))} is not allowed. This server allows ${allowed}: see 'varve serve --allow-boot-arg'.`,
  );
}

/** Boots an image, with no template. */
export async function createFromImage(
  parts: CreationParts,
  request: ColdRequest,
  timed: StageTimer,
): Promise<SandboxRecord> {
  const { host, templates, transitions } = parts;
  const { bootArguments = [], timeoutMs, signal, team, anonymous } = request;
  checkBootArguments(bootArguments, parts.bootArgumentPrefixes);
  using lease = host.store.blobs.lease();
  const driveOf = async ({ name, image, path, subPath, readOnly, diskMiB }: ImageDrive): Promise<NewDrive> => {
    const { content } = await templates.imageContent(image, { diskMiB, signal, team, anonymous }, lease);
    const { disk: layers, diskMiB: sizeMiB } = content;
    return { name, sizeMiB, layers, sharedLayers: layers.length, readOnly, mounts: [{ path, subPath }] };
  };
  const [root, ...drives] = await timed("template", () =>
    allOrFirstFailure([templates.imageContent(request.image, request, lease), ...(request.drives ?? []).map(driveOf)]),
  );
  return await transitions.create({
    content: withDrives(root.content, drives),
    settings: { ...settingsOf(request, { templateId: newId() }), bootArguments: [...bootArguments] },
    timeoutMs,
    volumeMounts: request.volumeMounts,
    signal,
    timed,
    afterFirstBoot: async (guest) => {
      if (root.needsGrowing) await guest.growDisk(root.content.diskMiB * 2 ** 20);
      await guest.prepareTemplate();
    },
  });
}
