import { type BuildInfo, type Runtime, RuntimeError, type SnapshotInfo, templateIdOf } from "@varve/runtime";
import { HttpError } from "../control/errors.ts";
import { type Caller, owns } from "../keys/caller.ts";
import { mayUse, meaningsOf, templateNotFound } from "../keys/names.ts";

/** A name with all its tags. It may have only builds that are not ready. */
export interface Template {
  readonly id: string;
  /** As it is stored. */
  readonly name: string;
  readonly team?: string;
  readonly public: boolean;
  readonly tags: ReadonlyMap<string, SnapshotInfo>;
}

export async function unlessNotFound<T>(work: Promise<T>): Promise<T | undefined> {
  try {
    return await work;
  } catch (error) {
    if (error instanceof RuntimeError && error.code === "SNAPSHOT_NOT_FOUND") return undefined;
    throw error;
  }
}

/** From this server's records. */
export function templateNamed({ builds, snapshots }: Runtime, name: string): Template | undefined {
  const tags = new Map<string, SnapshotInfo>();
  for (const [tag, id] of builds.tags.of(name)) {
    const snapshot = snapshots.known(id);
    if (snapshot) tags.set(tag, snapshot);
  }
  const main = tags.get("default") ?? tags.values().next().value;
  const owner = main ?? builds.of(name)[0];
  return owner && { id: templateIdOf(name), name, team: owner.team, public: main?.public ?? false, tags };
}

/** By its ID, its name, or a snapshot's ID. A tag in the reference is ignored. */
export async function findTemplate(runtime: Runtime, caller: Caller, reference: string): Promise<Template | undefined> {
  const { snapshots, builds } = runtime;
  const meanings = meaningsOf(caller, reference);
  const known = (meaning: string): Template | undefined => {
    const snapshot = snapshots.known(meaning);
    const name = builds.tags.templateOf(snapshot?.id === meaning ? (snapshot.names[0] ?? "") : meaning);
    const template = name === undefined ? undefined : templateNamed(runtime, name);
    return template && mayUse(caller, template) ? template : undefined;
  };
  const found = meanings.map(known).find(Boolean);
  if (found) return found;
  // Another server may have published it.
  for (const meaning of meanings) await unlessNotFound(snapshots.get(meaning));
  return meanings.map(known).find(Boolean);
}

export async function visibleTemplate(runtime: Runtime, caller: Caller, reference: string): Promise<Template> {
  const template = await findTemplate(runtime, caller, reference);
  if (template) return template;
  throw templateNotFound(reference);
}

export async function changeableTemplate(runtime: Runtime, caller: Caller, reference: string): Promise<Template> {
  const template = await visibleTemplate(runtime, caller, reference);
  if (owns(caller, template)) return template;
  throw new HttpError(403, `The template ${template.name} is public, and only its team or an admin can change it.`);
}

export function ownBuild({ builds }: Runtime, caller: Caller, ids: { templateID: string; buildID: string }): BuildInfo {
  const build = builds.get(ids.buildID);
  const isOfIt =
    build && meaningsOf(caller, ids.templateID).some((it) => builds.tags.templateOf(it) === build.template);
  if (isOfIt && owns(caller, build)) return build;
  throw new HttpError(
    404,
    "The build was not found. A server keeps its builds for a week, or until their template is deleted.",
  );
}
