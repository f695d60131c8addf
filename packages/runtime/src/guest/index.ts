export type { ProcessDefaults } from "./defaults.ts";
export type { FileEntry } from "./entries.ts";
export { GuestError, type GuestErrorCode } from "./errors.ts";
export { Guest, type GuestUser } from "./guest.ts";
export { buildInitramfs } from "./initramfs.ts";
export type { GuestMetrics } from "./metrics.ts";
export type { ProcessEvent, ProcessExit, ProcessReader } from "./process-output.ts";
export { AGENT_PORT_NAME, AGENT_PROTOCOL_VERSION } from "./protocol.ts";
export type { FileChange, Watch } from "./watch.ts";
