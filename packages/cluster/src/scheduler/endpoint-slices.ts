import { isIPv6 } from "node:net";
import { DiscoveryV1Api, KubeConfig } from "@kubernetes/client-node";
import { RuntimeError } from "@varve/runtime";
import { within } from "@varve/runtime/internal";
import type { AddressSource } from "./polled-discovery.ts";

const LIST_MS = 10_000;
const SERVICE = /^(?:(https?):\/\/)?([a-z0-9-]{1,63})\/([a-z0-9-]{1,63})(?::([a-z0-9-]{1,15}))?$/;

/**
 * The endpoints of a Service, given as `[https://]NAMESPACE/NAME[:PORT-NAME]`. Those that are not ready count too: a
 * node that drains in a terminating pod still has sandboxes.
 */
export function endpointSlices(service: string, kubeconfig: string | undefined): AddressSource {
  const [, scheme = "http", namespace, name, portName] = SERVICE.exec(service) ?? [];
  if (!name) throw new RuntimeError("BAD_REQUEST", "--node-service takes [https://]NAMESPACE/NAME[:PORT-NAME].");
  const config = new KubeConfig();
  if (kubeconfig !== undefined) config.loadFromFile(kubeconfig);
  else if (process.env.KUBERNETES_SERVICE_HOST) config.loadFromCluster();
  else throw new RuntimeError("BAD_REQUEST", "Outside a pod, --node-service needs --kubeconfig.");
  const api = config.makeApiClient(DiscoveryV1Api);
  return async () => {
    const listing = api.listNamespacedEndpointSlice({ namespace, labelSelector: `kubernetes.io/service-name=${name}` });
    const { items } = await within(LIST_MS, listing, () => new Error("Kubernetes does not answer."));
    const names = items.flatMap(({ ports }) => ports ?? []).map((port) => port.name);
    if (portName && names.length > 0 && !names.includes(portName))
      throw new RuntimeError("BAD_REQUEST", `The Service ${name} has no port named ${portName}. Check --node-service.`);
    return items.flatMap(({ endpoints, ports }) => {
      const port = ports?.find((port) => port.name === (portName ?? port.name))?.port;
      if (port === undefined) return [];
      // An endpoint's addresses all lead to the same pod.
      return (endpoints ?? []).map(
        ({ addresses: [host] }) => `${scheme}://${isIPv6(host) ? `[${host}]` : host}:${port}`,
      );
    });
  };
}
