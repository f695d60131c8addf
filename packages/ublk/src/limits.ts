export const SECTOR_BYTES = 512;
export const PAGE_BYTES = 4096;

/** The kernel splits longer reads and writes. */
export const REQUEST_BYTES_MAX = 1 << 20;

export const DEVICES_MAX = 4096;

/** One device's requests that wait on its target. Further ones stay in the kernel. */
export const WAITING_REQUESTS_MAX = 128;

/**
 * What one device may use of a turn of its thread's event loop before the other devices get theirs. A request counts as
 * its length, and as at least `REQUEST_COST_MIN`.
 */
export const TURN_BYTES = 4 << 20;
export const REQUEST_COST_MIN = 32 << 10;

/** As much as a stack can hold. */
export const BAY_BYTES = 2 ** 41;
export const BAYS = 32;
/** Bay N starts at N times `BAY_BYTES`. There is no bay 0, so no drive can pose as the rack's partition table. */
export const RACK_BYTES = (BAYS + 1) * BAY_BYTES;

export const TRACE_RANGES_MAX = 65_536;
