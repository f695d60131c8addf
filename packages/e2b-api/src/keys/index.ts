export { callerOf } from "./authenticate.ts";
export type { Caller } from "./caller.ts";
export { FileKeyStore } from "./file-store.ts";
export { Keyring, recordOfServerKey } from "./keyring.ts";
export { meaningsOf } from "./names.ts";
export { type KeyRecord, type KeyStore, keyRecordSchema, quotaSchema } from "./store.ts";
