export { BlockDaemon } from "./client.ts";
export type {
  Attachment,
  AttachRequest,
  Bay,
  ByteRange,
  DaemonOptions,
  DeviceCounts,
  DeviceKind,
  DeviceStatistics,
  FrontEnd,
  LayerReplacement,
  Snapshot,
  Statistics,
  Trace,
  WarmRequest,
} from "./devices.ts";
export { DeviceError, type DeviceErrorCode } from "./errors.ts";
export { BAY_BYTES, BAYS } from "./limits.ts";
export { type ServedDevice, type ServeOptions, serveDevice } from "./serve.ts";
export type { BlockTarget } from "./target.ts";
