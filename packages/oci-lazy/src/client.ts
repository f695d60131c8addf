// What a client of a Varve server needs to know of images. None of it loads an addon.
export { decompressed } from "./oci/compression.ts";
export { parseImageReference } from "./reference.ts";
export { resolveAccess } from "./registry/access.ts";
export { findCredentials } from "./registry/credentials.ts";
