// What a host needs, and making it so. Nothing here loads an addon when it is imported.
export { CONTROLLERS, locateCgroup } from "../jail/cgroup-layout.ts";
export { findFirecracker } from "../vmm/firecracker-release.ts";
export { inspectHostCpu } from "../vmm/host-cpu.ts";
export { findRclone } from "../workspaces/rclone.ts";
export { defaultCacheDirectory } from "./cache.ts";
export { checkOptions } from "./check-options.ts";
export { checkCompiled, compile } from "./compile.ts";
export { fillCache, isCacheFilled } from "./fill-cache.ts";
export { findProgram, PACKAGES, type Program } from "./programs.ts";
