export type { ProcessDefaults } from "./defaults.ts";
export { GuestError, type GuestErrorCode } from "./errors.ts";
export { Guest, type GuestUser } from "./guest.ts";
export { buildInitramfs } from "./initramfs.ts";
export type { ProcessEvent, ProcessExit, ProcessReader } from "./process-output.ts";
export { AGENT_PORT_NAME, AGENT_PROTOCOL_VERSION } from "./protocol.ts";
