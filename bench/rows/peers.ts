import { join } from "node:path";
import { writeOciLayout } from "@varve/oci-lazy";
import { BlockDaemon } from "@varve/ublk";
import { Sandbox } from "e2b";
import { TestCluster } from "../../test/support/cluster.ts";
import { busybox } from "../../test/support/layers.ts";
import { realImage } from "../images/real-image.ts";
import { startSlowLink } from "../images/slow-link.ts";
import type { BenchContext, Row } from "../row.ts";

async function workload(context: BenchContext): Promise<{ image: string; command: string }> {
  if (!context.small) return { image: `oci:${await realImage(context)}:bench`, command: "python3 -c 'import numpy'" };
  const layout = join(context.directory, "image");
  await writeOciLayout(layout, { layers: [busybox()], config: { env: ["PATH=/bin"] } });
  return { image: `oci:${layout}`, command: "busybox true" };
}

export const rows: Row[] = [
  {
    id: "peer-origin-bytes",
    unit: "MiB",
    rounds: 3,
    async prepare(context) {
      const { image, command } = await workload(context);
      const cluster = context.cleanup.use(await TestCluster.start({ nodes: 1 }));
      const link = context.cleanup.use(await startSlowLink(cluster.minio.port));
      const repository = cluster.minio.repository("cluster", Number(link.host.split(":")[1]));
      const [{ server: publisher }] = cluster.nodes;
      await publisher.varve("pull", image, "--name", "bench");
      // It would be a warm peer.
      await publisher.signal("SIGTERM");
      context.note("all that S3 sends while new nodes each start a sandbox of one image and run a command in it");

      const originMiB = (count: number) => async (): Promise<number> => {
        await using round = new AsyncDisposableStack();
        const nodes = await Promise.all(
          Array.from({ length: count }, () => cluster.addNode([`--repository=${repository}`])),
        );
        for (const { server } of nodes) round.use(server);
        const before = link.downloadedBytes;
        await Promise.all(
          nodes.map(async ({ server }) => {
            const sandbox = await Sandbox.create("bench", server.sdk);
            round.defer(async () => void (await sandbox.kill()));
            await sandbox.commands.run(command, { user: "root", timeoutMs: 0 });
          }),
        );
        const bytes = link.downloadedBytes - before;
        for (const { server } of nodes) {
          await using daemon = await BlockDaemon.start({ directory: join(server.directory, "block") });
          context.note(`one node of ${count}: ${JSON.stringify((await daemon.statistics()).peers)}`);
        }
        return bytes / 2 ** 20;
      };
      return { value: originMiB(3), baseline: originMiB(1) };
    },
  },
];
