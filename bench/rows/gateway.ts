import { Sandbox } from "e2b";
import { TestCluster } from "../../test/support/cluster.ts";
import { elapsedMs, quantile, type Row } from "../row.ts";

const gatewayExec: Row = {
  id: "gateway-exec",
  unit: "ms",
  rounds: 15,
  async prepare({ small, cleanup }) {
    const cluster = cleanup.use(await TestCluster.start({ nodes: 1, gateways: 1 }));
    const [[{ server }], [gateway]] = [cluster.nodes, cluster.gateways];
    const throughGateway = await Sandbox.create({ ...gateway.sdk, timeoutMs: 3600_000 });
    cleanup.defer(async () => void (await throughGateway.kill()));
    const straight = await Sandbox.connect(throughGateway.sandboxId, server.sdk);
    const median = async (sandbox: Sandbox, count: number): Promise<number> => {
      const samples: number[] = [];
      while (samples.length < count) samples.push(await elapsedMs(() => sandbox.commands.run("true")));
      return quantile(samples, 0.5);
    };
    const runs = small ? 2 : 20;
    for (const sandbox of [straight, throughGateway]) await median(sandbox, 3 * runs);
    return { value: () => median(throughGateway, runs), baseline: () => median(straight, runs) };
  },
};

export const rows: Row[] = [gatewayExec];
