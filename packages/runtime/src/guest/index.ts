export type { ProcessDefaults } from "./defaults.ts";
export type { FileEntry } from "./entries.ts";
export { GuestError, type GuestErrorCode } from "./errors.ts";
export { Guest, type GuestUser } from "./guest.ts";
export type { GuestMetrics } from "./metrics.ts";
export type { ProcessEvent, ProcessExit, ProcessReader } from "./process-output.ts";
export type { FileChange, Watch } from "./watch.ts";
