import { expect, test } from "vitest";
import type { SandboxSnapshot, SandboxSnapshotClass } from "../src/snapshots/kinds.ts";
import { surplusOf, termsOf } from "../src/snapshots/retention.ts";

const metadataOf = (name: string) => ({ name, namespace: "n", uid: name, resourceVersion: "1", creationTimestamp: "" });

function takenOn(day: number, status: SandboxSnapshot["status"] = {}, spec: object = {}): SandboxSnapshot {
  return {
    metadata: metadataOf(`day-${day}`),
    spec: { sandboxRef: { kind: "Sandbox", name: "s" }, memory: true, ...spec },
    status: { phase: "Completed", published: true, creationTime: `2030-01-0${day}T00:00:00.000Z`, ...status },
  };
}

const weekly: SandboxSnapshotClass = {
  metadata: metadataOf("default"),
  spec: { deletionPolicy: "Retain", maxAge: "7d" },
};

test("a snapshot's own terms come before its class's, and those before the defaults", () => {
  expect(termsOf(takenOn(1), undefined)).toEqual({ deletionPolicy: "Delete" });
  expect(termsOf(takenOn(1), weekly)).toEqual({
    snapshotClassName: "default",
    deletionPolicy: "Retain",
    expirationTime: "2030-01-08T00:00:00.000Z",
  });
  expect(termsOf(takenOn(1, {}, { maxAge: "90m", deletionPolicy: "Delete" }), weekly)).toMatchObject({
    deletionPolicy: "Delete",
    expirationTime: "2030-01-01T01:30:00.000Z",
  });
});

test("a deleted class's terms go on holding, and an edited one's change", () => {
  const terms = termsOf(takenOn(1), weekly);
  expect(termsOf(takenOn(1, terms), undefined)).toEqual(terms);
  expect(termsOf(takenOn(1, terms, { snapshotClassName: "misspelt" }), undefined)).toEqual(terms);
  expect(termsOf(takenOn(1, terms), { ...weekly, spec: { deletionPolicy: "Retain" } }).expirationTime).toBe(undefined);
});

test("only a snapshot that is safe takes an older one's place", () => {
  const surplus = (...series: SandboxSnapshot[]): string[] => surplusOf(series, 2).map(({ metadata }) => metadata.name);
  expect(surplus(takenOn(2), takenOn(4), takenOn(1), takenOn(3))).toEqual(["day-2", "day-1"]);
  const leaving = { ...takenOn(3), metadata: { ...metadataOf("day-3"), deletionTimestamp: "now" } };
  for (const third of [takenOn(3, { published: false }), takenOn(3, { phase: "Failed" }), leaving]) {
    expect(surplus(takenOn(1), takenOn(2), third)).toEqual([]);
  }
});
