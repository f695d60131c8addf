import type { Kind, KubeObject, NamespacedObject, Status } from "../control/objects.ts";

type DeletionPolicy = "Delete" | "Retain";

export interface SandboxSnapshot extends NamespacedObject {
  readonly spec: {
    readonly sandboxRef: { readonly kind: "Sandbox" | "SandboxClaim"; readonly name: string };
    readonly memory: boolean;
    readonly snapshotClassName?: string;
    readonly deletionPolicy?: DeletionPolicy;
    readonly maxAge?: string;
  };
  readonly status?: Status & {
    readonly phase?: "Pending" | "InProgress" | "Completed" | "Failed";
    readonly snapshotID?: string;
    /** Written before a capture is asked for, so that the next leader can find it. */
    readonly sandboxID?: string;
    readonly snapshotClassName?: string;
    readonly deletionPolicy?: DeletionPolicy;
    readonly published?: boolean;
    readonly creationTime?: string;
    readonly expirationTime?: string;
  };
}

export interface SandboxSnapshotClass extends KubeObject {
  readonly spec: { readonly deletionPolicy: DeletionPolicy; readonly maxAge?: string; readonly maxCount?: number };
}

export const SNAPSHOT: Kind<SandboxSnapshot> = {
  apiVersion: "varve.dev/v1beta1",
  kind: "SandboxSnapshot",
  plural: "sandboxsnapshots",
};

export const SNAPSHOT_CLASS: Kind<SandboxSnapshotClass> = {
  apiVersion: "varve.dev/v1beta1",
  kind: "SandboxSnapshotClass",
  plural: "sandboxsnapshotclasses",
};
