export { alignedBuffer, sharedTable } from "./alignment.ts";
export { crc32c, isAllZero, leadingRun } from "./bytes.ts";
export { type Algorithm, BlockCodec, type CompressionSettings } from "./codecs.ts";
export { CommandRing } from "./commands.ts";
export {
  becomeIoFlusher,
  findOpener,
  forceUnmount,
  loadPages,
  mountFuse,
  readMessage,
  writeMessage,
} from "./devices.ts";
export {
  allocateSync,
  closeDescriptor,
  dataExtents,
  lock,
  punchHoleSync,
  reserveSync,
  tryLock,
} from "./files.ts";
export { trimHeap } from "./heap.ts";
export { MappedWriter } from "./mapped-writes.ts";
export { createMemoryFile, Mapping } from "./mappings.ts";
export { NetworkNamespace } from "./namespaces.ts";
export { KEEPER_PROGRAM, PacketSocket } from "./packets.ts";
export { type PageRun, scanPages } from "./pages.ts";
export { ProcessHandle, readProcessMemory } from "./process.ts";
export { readAt } from "./reads.ts";
export { hasUnreadOutput } from "./sockets.ts";
export { readCached, writeFully } from "./transfers.ts";
export { ReadableWatch } from "./watch.ts";
