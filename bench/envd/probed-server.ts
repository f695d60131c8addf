// The real server, which its parent can also ask to time a command that goes straight to a sandbox's agent.
import { once } from "node:events";
import { ApiServer } from "@varve/e2b-api";
import { Runtime } from "@varve/runtime";
import { createLogger } from "../../packages/cli/src/logger.ts";
import { elapsedMs } from "../row.ts";

const [dataDirectory, apiKey] = process.argv.slice(2);
await using server = await ApiServer.listen("127.0.0.1", 0);
await using runtime = await Runtime.open({ dataDirectory, poolSize: 0 });
await runtime.prepareBase();
await server.serve({ runtime, apiKey, logger: createLogger() });

process.on("message", async ({ sandboxId, argv }: { sandboxId: string; argv: string[] }) => {
  const guest = await runtime.sandboxes.enter(sandboxId);
  process.send?.(await elapsedMs(() => guest.run(argv)));
});
process.send?.(server.port);
await once(process, "disconnect");
for (const { id } of runtime.sandboxes.list({ state: "running" })) await runtime.sandboxes.kill(id);
