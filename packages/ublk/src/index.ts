export { BlockDaemon } from "./client.ts";
export type {
  Attachment,
  AttachRequest,
  DaemonOptions,
  DeviceKind,
  DeviceStatistics,
  FrontEnd,
  LayerReplacement,
  Snapshot,
  Statistics,
  WarmRequest,
} from "./devices.ts";
export { DeviceError } from "./errors.ts";
