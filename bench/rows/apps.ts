import { setTimeout } from "node:timers/promises";
import { Sandbox } from "@e2b/code-interpreter";
import { serverWith } from "../../test/support/built-ins.ts";
import { elapsedMs, type Row } from "../row.ts";

const USE_PANDAS =
  "import pandas as pd; int(pd.DataFrame({'k': list('aba'), 'v': [1, 2, 3]}).groupby('k').v.sum()['a'])";
const IMPORT_PANDAS = "python3 -c 'import pandas'";
/** The server's own default. Test servers have none. */
const POOL_SIZE = "2";
/** Long enough for the pool to refill. */
const SETTLE_MS = 1000;

const interpreterStart: Row = {
  id: "interpreter-start",
  unit: "ms",
  rounds: 7,
  async prepare({ cleanup, small }) {
    const server = cleanup.use(await serverWith("code-interpreter-v1", ["--pool-size", POOL_SIZE]));
    const options = { ...server.sdk, timeoutMs: 3600_000 };
    const settle = (): Promise<void> => setTimeout(small ? 0 : SETTLE_MS);
    const running = await Sandbox.create(options);
    const importPandas = (): Promise<unknown> => running.commands.run(IMPORT_PANDAS, { timeoutMs: 0 });
    // The baseline gets warm caches, in the guest and in the emulator.
    if (!small) await importPandas();
    return {
      async value() {
        await settle();
        const startedAt = performance.now();
        const sandbox = await Sandbox.create(options);
        const { text, error } = await sandbox.runCode(USE_PANDAS);
        const elapsed = performance.now() - startedAt;
        await sandbox.kill();
        if (text !== "4") throw new Error(`pandas gave ${text}. ${error?.traceback}`);
        return elapsed;
      },
      async baseline() {
        await settle();
        return elapsedMs(importPandas);
      },
    };
  },
};

export const rows: readonly Row[] = [interpreterStart];
