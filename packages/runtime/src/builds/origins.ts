// What a stage starts from.
import { mkdtempDisposable } from "node:fs/promises";
import { join } from "node:path";
import { codeOf } from "@varve/native/portable";
import { type ImageConfig, inspectImage, parseImageReference, writeOciLayout } from "@varve/oci-lazy";
import type { Content } from "../content.ts";
import { RuntimeError } from "../errors.ts";
import type { Host } from "../machine/host.ts";
import { BASE_TEMPLATE, isBuiltIn } from "../snapshots/base.ts";
import { snapshotNotFound } from "../snapshots/catalog.ts";
import type { Details } from "../snapshots/details.ts";
import type { Templates } from "../snapshots/templates.ts";
import type { Lease } from "../store/blobs.ts";
import { documentKey } from "../store/snapshots.ts";
import { checkedShape, type ImageAccess, imageContent, registryAccess, type Shape } from "./image-content.ts";
import type { BuildLog } from "./log.ts";
import type { Origin } from "./plan.ts";
import { credentialsOf } from "./registry-login.ts";

/** What the SDKs ask for when they are given no image. */
const SDK_DEFAULT_IMAGE = "e2bdev/base";
const SDK_DEFAULT_PROBE_MS = 10_000;

/** A disk that has not been booted, and what goes with it. */
export interface Ground {
  readonly content: Content;
  readonly details: Details;
  readonly needsGrowing: boolean;
}

export interface Start extends Ground {
  /** Equal only for equal disks and settings. */
  readonly identity: unknown;
  readonly isImage: boolean;
}

export interface OriginParts {
  readonly host: Host;
  readonly templates: Templates;
  readonly request: Shape & ImageAccess;
  readonly log: BuildLog;
  readonly lease: Lease;
  readonly signal: AbortSignal;
}

type OutsideOrigin = Exclude<Origin, { stage: number }>;

export async function resolveOrigin(parts: OriginParts, origin: OutsideOrigin): Promise<Start> {
  const { host, request, log, signal } = parts;
  if ("template" in origin) return fromTemplate(parts, origin.template);
  if ("scratch" in origin) {
    await using scratch = await mkdtempDisposable(join(host.store.directory.scratch, "scratch-"));
    await writeOciLayout(scratch.path, { layers: [], config: {} });
    const start = await fromImage(parts, `oci:${scratch.path}`, {});
    return { ...start, identity: "scratch", content: { ...start.content, image: { source: "scratch", digest: "" } } };
  }
  // Its error hides a password that was put in the name.
  parseImageReference(origin.image);
  const access = { ...request, credentials: await credentialsOf(origin.login, signal) };
  if (origin.image === SDK_DEFAULT_IMAGE && !(await isWithinReach(origin.image, access, signal))) {
    log.say(`${origin.image} is out of reach, so this build starts from the template "${BASE_TEMPLATE}".`, "warn");
    return fromTemplate(parts, BASE_TEMPLATE);
  }
  log.say(`From the image ${origin.image}`);
  return fromImage(parts, origin.image, access);
}

/** Fetches no layer. */
export async function imageConfig(source: string, access: ImageAccess, signal: AbortSignal): Promise<ImageConfig> {
  return (await inspectImage(source, { access: registryAccess(access), signal })).config;
}

async function isWithinReach(source: string, access: ImageAccess, signal: AbortSignal): Promise<boolean> {
  try {
    await imageConfig(source, access, AbortSignal.any([signal, AbortSignal.timeout(SDK_DEFAULT_PROBE_MS)]));
    return true;
  } catch (error) {
    signal.throwIfAborted();
    return codeOf(error) === "IMAGE_LOGIN_REFUSED" && access.credentials !== undefined;
  }
}

async function fromImage(parts: OriginParts, source: string, access: ImageAccess): Promise<Start> {
  const { host, request, log, lease, signal } = parts;
  let shownLabel = "";
  const onProgress = ({ label }: { label: string }): void => {
    if (label !== shownLabel) log.say(label);
    shownLabel = label;
  };
  const { cpuCount, memoryMiB, diskMiB } = request;
  const options = { ...access, cpuCount, memoryMiB, diskMiB, signal, onProgress };
  const { content, needsGrowing } = await imageContent(host, source, options, lease);
  const identity = [content.image.digest, content.disk.map((layer) => host.store.blobs.published(layer))];
  return { content, needsGrowing, details: {}, identity, isImage: true };
}

/** Takes its root disk alone: not its memory, its volumes, or the variables that its sandbox was given. */
async function fromTemplate(parts: OriginParts, reference: string): Promise<Start> {
  const { host, templates, request, log, lease, signal } = parts;
  const { blobs, snapshots, transfers } = host.store;
  const template = snapshots.get((await templates.obtain(reference, { patient: true })).id);
  if (!template) throw snapshotNotFound(reference);
  log.say(`From the template ${snapshots.namesOf(template.id)[0] ?? template.id}`);
  const { image, defaults, disk, diskMiB: ownMiB } = template.content;
  blobs.pin(lease.id, disk);
  if (!(await transfers.hold(disk, documentKey(template), signal))) throw snapshotNotFound(reference);
  const { diskMiB = ownMiB } = request;
  if (diskMiB < ownMiB) {
    throw new RuntimeError("BAD_REQUEST", `The template's disk has ${ownMiB} MiB, and a disk cannot shrink.`);
  }
  const { cpuCount = template.content.cpuCount, memoryMiB = template.content.memoryMiB } = request;
  const shape = { ...checkedShape(host, { cpuCount, memoryMiB }), diskMiB };
  const { startCommand, readyCommand, buildEnv, provisioned = isBuiltIn(template) } = template.details ?? {};
  const user = defaults.user || (provisioned ? "user" : "root");
  const startedAs = template.details?.startedAs ?? { user, cwd: defaults.workingDir };
  return {
    content: { ...shape, image, defaults, env: {}, disk, sharedDiskLayers: disk.length, traces: [] },
    details: { startCommand, readyCommand, startedAs, buildEnv, provisioned },
    needsGrowing: diskMiB > ownMiB,
    identity: template.id,
    isImage: false,
  };
}
