import { expect, test } from "vitest";
import { endpointSlices } from "../../../cluster/src/scheduler/endpoint-slices.ts";
import type { World } from "../support/world.ts";

/** Kubernetes takes no loopback address for an endpoint, so this stops at the list, and connects to nothing. */
export function discoveryTests(world: World): void {
  test("a Service's slices give each pod once, ready or not, at the port that is named", async () => {
    const { api, kubeconfig, controllerKubeconfig } = world.cluster;
    const path = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
    const ports = [
      { name: "metrics", port: 9464 },
      { name: "api", port: 8000 },
    ];
    const add = (name: string, service: string, addressType: string, endpoints: object[]) => {
      const metadata = { name, labels: { "kubernetes.io/service-name": service } };
      return api.request("POST", path, { metadata, addressType, ports, endpoints });
    };
    await add("a", "nodes", "IPv4", [
      { addresses: ["192.0.2.1", "192.0.2.2"] },
      { addresses: ["192.0.2.3"], conditions: { ready: false, terminating: true } },
    ]);
    await add("b", "nodes", "IPv6", [{ addresses: ["2001:db8::1"] }]);
    await add("c", "nodes", "IPv4", []);
    await add("d", "others", "IPv4", [{ addresses: ["192.0.2.9"] }]);

    const list = endpointSlices("https://default/nodes:api", kubeconfig);
    expect(await list()).toEqual(["https://192.0.2.1:8000", "https://192.0.2.3:8000", "https://[2001:db8::1]:8000"]);
    await api.request("DELETE", `${path}/a`);
    expect(await list()).toEqual(["https://[2001:db8::1]:8000"]);
    expect(await endpointSlices("default/nodes", kubeconfig)()).toEqual(["http://[2001:db8::1]:9464"]);
    await expect(endpointSlices("default/nodes:web", kubeconfig)()).rejects.toThrow(/no port named web/);
    await expect(endpointSlices("default/nodes", controllerKubeconfig)()).rejects.toThrow(/cannot list resource/);
  });
}
