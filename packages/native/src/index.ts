export { crc32c, isAllZero, leadingRun } from "./bytes.ts";
export { type Algorithm, BlockCodec } from "./codecs.ts";
export {
  allocateSync,
  closeDescriptor,
  dataExtents,
  dropCache,
  type LockMode,
  lock,
  punchHole,
  punchHoleSync,
  readCached,
  syncFileRange,
  tryLock,
  writeFully,
} from "./files.ts";
export { ProcessHandle, readProcessMemory, readProcessMemorySync } from "./process.ts";
export { ReadableWatch } from "./watch.ts";
