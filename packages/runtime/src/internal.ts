// For Varve's own packages, which name this one's exact version. It is no public interface, and changes without notice.

export { codeOf, messageOf } from "@varve/native/portable";
export { Background } from "./async/background.ts";
export { KeyedQueue } from "./async/keyed-queue.ts";
export { within } from "./async/settle.ts";
export type { ForkShare, Found, Holding } from "./cluster/coordinator.ts";
export { newId } from "./ids.ts";
export { DEFAULT_TEAM } from "./snapshots/details.ts";
export { whyIncompatible } from "./vmm/compatibility.ts";
export { type VmmIdentity, vmmIdentitySchema } from "./vmm/vmm.ts";
