export { BlockDaemon } from "./client.ts";
export type {
  Attachment,
  AttachRequest,
  Bay,
  ByteRange,
  DaemonOptions,
  DeviceKind,
  DeviceStatistics,
  FrontEnd,
  LayerReplacement,
  Snapshot,
  Statistics,
  Trace,
  WarmRequest,
} from "./devices.ts";
export { DeviceError } from "./errors.ts";
export { BAY_BYTES, BAYS } from "./limits.ts";
export { type ServedDevice, type ServeOptions, serveDevice } from "./serve.ts";
export type { BlockTarget } from "./target.ts";
