export const SHAPE = { cpuCount: 1, memoryMiB: 256 };
export const LIMITS = { bytesPerSecond: 2 ** 20, operationsPerSecond: 10 };
