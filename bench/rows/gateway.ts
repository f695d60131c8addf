import { Sandbox } from "e2b";
import { TestCluster } from "../../test/support/cluster.ts";
import { elapsedMs, type Row } from "../row.ts";

const gatewayExec: Row = {
  id: "gateway-exec",
  unit: "ms",
  // One command each, since the guest's speed drifts by more than the gateway adds.
  rounds: 301,
  async prepare({ small, cleanup }) {
    const cluster = cleanup.use(await TestCluster.start({ nodes: 1, gateways: 1 }));
    const [[{ server }], [gateway]] = [cluster.nodes, cluster.gateways];
    const throughGateway = await Sandbox.create({ ...gateway.sdk, timeoutMs: 3600_000 });
    cleanup.defer(async () => void (await throughGateway.kill()));
    const straight = await Sandbox.connect(throughGateway.sandboxId, server.sdk);
    const time = (sandbox: Sandbox): Promise<number> => elapsedMs(() => sandbox.commands.run("true"));
    for (let run = 0; run < (small ? 2 : 60); run++)
      for (const sandbox of [straight, throughGateway]) await time(sandbox);
    return { value: () => time(throughGateway), baseline: () => time(straight) };
  },
};

export const rows: Row[] = [gatewayExec];
