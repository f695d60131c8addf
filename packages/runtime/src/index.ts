export { RuntimeError, type RuntimeErrorCode } from "./errors.ts";
export * from "./guest/index.ts";
export type { Safety, SandboxInfo, SnapshotInfo } from "./info.ts";
export type { CreateRequest, Sandboxes } from "./lifecycle/sandboxes.ts";
export type { ExpiryPolicy } from "./repository/expiry.ts";
export { Runtime, type RuntimeOptions, type Usage } from "./runtime.ts";
export type { Collection } from "./snapshots/collector.ts";
export type { Library } from "./snapshots/library.ts";
