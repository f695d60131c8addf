/** How `--node-timeout` is spent between a node's last sign of life and the loss of its running sandboxes. */
export interface Timing {
  /** Its lease ends, and it gets no more work. It is also how long one good sign lets the node answer. */
  readonly leaseMs: number;
  /** Then it has this long to come back, as from a restart. After that it is fenced. */
  readonly graceMs: number;
  /** Then its last permit must run out. */
  readonly fenceMs: number;
}

/** For clocks that run at different rates, and the cutting of connections. */
const MARGIN = 1.1;

export function timingOf(timeoutMs: number): Timing {
  // etcd counts in seconds.
  const leaseMs = 1000 * Math.max(2, Math.floor(timeoutMs / 4000));
  const fenceMs = MARGIN * leaseMs;
  return { leaseMs, graceMs: Math.max(0, timeoutMs - leaseMs - fenceMs), fenceMs };
}
