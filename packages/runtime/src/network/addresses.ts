// What every guest sees, on every host. Snapshots hold these values, so they never change.

/** From 192.0.0.0/29, which is set aside for links like this one (RFC 7335), so it hides no real destination. */
export const GUEST_ADDRESS = "192.0.0.2";
/** The guest's router and name server. */
export const GATEWAY_ADDRESS = "192.0.0.1";
export const GUEST_PREFIX = 30;
export const GATEWAY_MAC = "06:00:00:00:00:01";
