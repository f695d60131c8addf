import type { SandboxSnapshot, SandboxSnapshotClass } from "./kinds.ts";

const UNIT_MS: Record<string, number> = { s: 1000, m: 60_000, h: 3_600_000, d: 86_400_000 };

type Terms = Pick<NonNullable<SandboxSnapshot["status"]>, "snapshotClassName" | "deletionPolicy" | "expirationTime">;

export const classNameOf = ({ spec }: SandboxSnapshot): string => spec.snapshotClassName ?? "default";

/** The snapshot's own fields come first. Once its class is deleted, what that last said still holds. */
export function termsOf(snapshot: SandboxSnapshot, itsClass: SandboxSnapshotClass | undefined): Terms {
  const { spec, status = {} } = snapshot;
  // A name that is misspelt changes nothing either, least of all Retain to Delete.
  const lacksClass = !itsClass && (spec.snapshotClassName !== undefined || status.snapshotClassName === "default");
  const earlier: Terms = lacksClass ? status : {};
  const maxAge = spec.maxAge ?? itsClass?.spec.maxAge;
  const expiry = (from: string, age: string): string =>
    new Date(Date.parse(from) + Number.parseInt(age, 10) * UNIT_MS[age.slice(-1)]).toISOString();
  return {
    snapshotClassName: itsClass?.metadata.name ?? earlier.snapshotClassName,
    deletionPolicy: spec.deletionPolicy ?? itsClass?.spec.deletionPolicy ?? earlier.deletionPolicy ?? "Delete",
    expirationTime: maxAge && status.creationTime ? expiry(status.creationTime, maxAge) : earlier.expirationTime,
  };
}

/** Those that have `maxCount` newer ones which are safe in the repository. No other may take an old one's place. */
export function surplusOf(series: readonly SandboxSnapshot[], maxCount: number): SandboxSnapshot[] {
  const timeOf = ({ status }: SandboxSnapshot): number => Date.parse(status?.creationTime ?? "");
  const newestFirst = series
    .filter(({ metadata, status }) => status?.creationTime && !metadata.deletionTimestamp)
    .sort((a, b) => timeOf(b) - timeOf(a) || a.metadata.uid.localeCompare(b.metadata.uid));
  const last = newestFirst.filter(({ status }) => status?.phase === "Completed" && status.published)[maxCount - 1];
  return last ? newestFirst.slice(newestFirst.indexOf(last) + 1) : [];
}
