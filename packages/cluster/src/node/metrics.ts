import { Gauge, type Registry } from "prom-client";

interface Standing {
  isConnected(): boolean;
  isDraining(): boolean;
}

export function addMembershipMetrics(registry: Registry, { isConnected, isDraining }: Standing): void {
  const add = (name: string, help: string, isSo: () => boolean): void => {
    const gauge: Gauge = new Gauge({ name, help, registers: [registry], collect: () => gauge.set(Number(isSo())) });
  };
  add("varve_cluster_connected", "1 while the node holds its place in etcd", isConnected);
  add("varve_cluster_draining", "1 while the node is drained or being drained", isDraining);
}
