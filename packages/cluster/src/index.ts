export type { ClusterAccess } from "./access.ts";
export type { EtcdSettings } from "./etcd/settings.ts";
export { ClusterNode, type NodeOptions } from "./node/node.ts";
