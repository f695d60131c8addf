import { expect, test } from "vitest";
import { containerOf, helmTemplate, probesOf, processOf, renderChart } from "../../../../test/support/chart.ts";
import { Daemon, SYSTEM_NAMESPACE } from "../../../../test/support/kube.ts";
import { VARVE } from "../../../../test/support/run.ts";
import { freePort } from "../../../oci-lazy/test/support/registry.ts";
import type { World } from "../support/world.ts";

const EVERYTHING = {
  image: { pullSecrets: ["registry"] },
  etcd: { endpoints: ["https://a:2379", "https://b:2379"], tlsSecretName: "etcd" },
  node: { maxUnavailable: "10%", extraEnv: [{ name: "A", value: "b" }], podAnnotations: { a: "b" } },
  gateway: { service: { type: "LoadBalancer" }, extraVolumes: [{ name: "more", emptyDir: {} }] },
  serviceMonitor: { enabled: true, labels: { release: "prometheus" } },
};

/** It stands in for the Prometheus operator's, and checks no field. */
const SERVICE_MONITORS = {
  metadata: { name: "servicemonitors.monitoring.coreos.com" },
  spec: {
    group: "monitoring.coreos.com",
    scope: "Namespaced",
    names: { kind: "ServiceMonitor", plural: "servicemonitors" },
    versions: [
      {
        name: "v1",
        served: true,
        storage: true,
        schema: { openAPIV3Schema: { type: "object", "x-kubernetes-preserve-unknown-fields": true } },
      },
    ],
  },
};

/** test/chart.slow.test.ts runs the nodes' and the gateway's pods. */
export function chartTests(world: World): void {
  test("it passes a server-side dry run, in which only the nodes break the restricted standard", async () => {
    const { cluster } = world;
    const labels = { "pod-security.kubernetes.io/warn": "restricted" };
    await cluster.api.request("POST", "/api/v1/namespaces", { metadata: { name: "varve", labels } });
    await cluster.api.request("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", SERVICE_MONITORS);
    const dryRun = ["apply", "--dry-run=server", "--validate=strict", "-f", "-"];
    for (const values of [{}, EVERYTHING]) {
      const { status, stdout, stderr } = await cluster.tryKubectl(dryRun, await renderChart(values));
      expect(status, stderr).toBe(0);
      expect(stdout).toContain("daemonset.apps/varve-node created");
      expect(stdout.includes("servicemonitor")).toBe(values === EVERYTHING);
      expect(stderr.split("\n").filter((line) => line.includes("PodSecurity"))).toEqual([
        expect.stringContaining('container "node" must not set securityContext.privileged'),
      ]);
    }
  });

  test.for([
    [{ node: { drainSecond: 5 } }, "drainSecond"],
    [{ clusterCIDRs: [] }, "Set clusterCIDRs"],
    [{ clusterCIDRs: ["10.0.0.0"] }, "clusterCIDRs"],
    [{ secretName: "" }, "Set secretName"],
    [{ repository: { url: "s3://key:secret@bucket" } }, "repository"],
  ] as const)("it refuses the values %j", async ([values, cause]) => {
    expect(await helmTemplate(values)).toMatchObject({ status: 1, stderr: expect.stringContaining(cause) });
  });

  test("its controller starts, and passes its probes while another leads", async () => {
    const container = containerOf(await renderChart(), "controller");
    const { argv, env } = processOf(container, { "api-key": world.server.apiKey });
    const port = await freePort();
    // Of two flags the later counts, though both are checked.
    const places = [
      `--url=${world.server.url}`,
      `--kubeconfig=${world.cluster.controllerKubeconfig}`,
      `--lease-namespace=${SYSTEM_NAMESPACE}`,
      "--metrics-host=127.0.0.1",
      `--metrics-port=${port}`,
    ];
    const args = [...argv.slice(argv.indexOf("varve") + 1), ...places];
    await using standby = new Daemon(VARVE, args, { ...process.env, ...env });
    await standby.logged("Waiting for the Lease");
    for (const probe of probesOf(container)) {
      expect(argv).toContain(`--metrics-port=${probe.port}`);
      await standby.until(async () => (await fetch(`http://127.0.0.1:${port}${probe.pathname}`)).ok);
    }
    expect(standby.log).not.toContain("is no setting");
  });
}
