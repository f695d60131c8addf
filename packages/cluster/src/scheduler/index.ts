export { serveScheduler } from "./grpc-server.ts";
export { withMetrics } from "./metrics.ts";
export { openScheduler, type SchedulerOptions } from "./open.ts";
export type { Scheduler } from "./scheduler.ts";
