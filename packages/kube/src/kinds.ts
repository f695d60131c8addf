// agent-sandbox's kinds. The CRDs in deploy/helm/varve/crds check all of this but the inside of a pod's spec.
import type { Kind, NamespacedObject, Status, Strings } from "./control/objects.ts";

export interface PodMetadata {
  readonly labels?: Strings;
  readonly annotations?: Strings;
}

export interface VolumeClaimTemplate {
  readonly metadata?: { readonly name?: string };
  readonly spec: unknown;
}

/** What a template hands to its sandboxes. */
export interface Blueprint {
  readonly podTemplate: { readonly metadata?: PodMetadata; readonly spec: unknown };
  readonly volumeClaimTemplates?: readonly VolumeClaimTemplate[];
  readonly service?: boolean;
}

export interface ContainerStatus {
  /** In the guest, while the command runs. */
  readonly pid?: number;
  readonly ready?: boolean;
  readonly restartCount: number;
  /** Short runs in a row, which set the wait before the next. */
  readonly crashes?: number;
  readonly startedAt?: string;
  readonly lastExit?: { readonly code: number; readonly at: string; readonly message?: string };
}

export interface Sandbox extends NamespacedObject {
  readonly spec: Blueprint & {
    readonly operatingMode?: "Running" | "Suspended";
    readonly shutdownTime?: string;
    readonly shutdownPolicy?: "Retain" | "Delete";
  };
  readonly status?: Status & {
    /** What the SDKs connect to. */
    readonly sandboxID?: string;
    readonly team?: string;
    readonly nodeName?: string;
    readonly selector?: string;
    /** Rises when a machine is lost or a start has failed for good. Each value makes one machine at most. */
    readonly attempt?: number;
    readonly container?: ContainerStatus;
  };
}

export interface NetworkRule {
  readonly ports?: readonly { readonly port?: number | string; readonly endPort?: number }[];
  readonly from?: readonly object[];
  readonly to?: readonly { readonly ipBlock?: { readonly cidr: string; readonly except?: readonly string[] } }[];
}

export type InjectionPolicy = "Disallowed" | "Allowed" | "Overrides";

export interface SandboxTemplate extends NamespacedObject {
  readonly spec: Blueprint & {
    readonly networkPolicy?: { readonly ingress?: readonly NetworkRule[]; readonly egress?: readonly NetworkRule[] };
    readonly networkPolicyManagement?: "Managed" | "Unmanaged";
    readonly envVarsInjectionPolicy?: InjectionPolicy;
    readonly volumeClaimTemplatesPolicy?: InjectionPolicy;
  };
}

export interface SandboxWarmPool extends NamespacedObject {
  readonly spec: {
    readonly replicas?: number;
    readonly sandboxTemplateRef: { readonly name: string };
    readonly updateStrategy?: { readonly type?: "OnReplenish" | "Recreate" };
  };
  readonly status?: Status & {
    readonly replicas?: number;
    readonly readyReplicas?: number;
    readonly selector?: string;
    readonly observedGeneration?: number;
  };
}

export interface SandboxClaim extends NamespacedObject {
  readonly spec: {
    readonly warmPoolRef: { readonly name: string };
    readonly lifecycle?: {
      readonly shutdownTime?: string;
      readonly ttlSecondsAfterFinished?: number;
      readonly shutdownPolicy?: "Retain" | "Delete" | "DeleteForeground";
    };
    readonly additionalPodMetadata?: PodMetadata;
    readonly env?: readonly { readonly name: string; readonly value: string; readonly containerName?: string }[];
    readonly volumeClaimTemplates?: readonly VolumeClaimTemplate[];
  };
  readonly status?: Status & { readonly sandbox?: { readonly name?: string; readonly sandboxID?: string } };
}

const EXTENSIONS = "extensions.agents.x-k8s.io/v1beta1";

export const SANDBOX: Kind<Sandbox> = { apiVersion: "agents.x-k8s.io/v1beta1", kind: "Sandbox", plural: "sandboxes" };
export const TEMPLATE: Kind<SandboxTemplate> = {
  apiVersion: EXTENSIONS,
  kind: "SandboxTemplate",
  plural: "sandboxtemplates",
};
export const POOL: Kind<SandboxWarmPool> = {
  apiVersion: EXTENSIONS,
  kind: "SandboxWarmPool",
  plural: "sandboxwarmpools",
};
export const CLAIM: Kind<SandboxClaim> = { apiVersion: EXTENSIONS, kind: "SandboxClaim", plural: "sandboxclaims" };

export const LABELS = {
  claim: "agents.x-k8s.io/claim-uid",
  launchType: "agents.x-k8s.io/launch-type",
  name: "agents.x-k8s.io/sandbox-name-hash",
  pool: "agents.x-k8s.io/warm-pool-sandbox",
  templateContent: "agents.x-k8s.io/sandbox-template-hash",
  templateName: "agents.x-k8s.io/sandbox-template-ref-hash",
} as const;

export const ANNOTATIONS = {
  sandbox: "agents.x-k8s.io/sandbox-name",
  template: "agents.x-k8s.io/sandbox-template-ref",
} as const;

/** Holds a Sandbox until its machine and its volumes are gone. */
export const FINALIZER = "varve.dev/machine";

/** agent-sandbox's label value for a name: 32 bits of FNV-1a. */
export function nameHash(name: string): string {
  const hash = Buffer.from(name).reduce((sum, byte) => Math.imul(sum ^ byte, 0x01000193), 0x811c9dc5);
  return (hash >>> 0).toString(16).padStart(8, "0");
}
