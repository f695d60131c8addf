import { constants } from "node:os";
import { Progress } from "./progress.ts";

/** Runs long work with a display of its progress. A signal lets it remove what it has half written, and then ends the command. */
export async function interruptible<T>(work: (signal: AbortSignal, progress: Progress) => Promise<T>): Promise<T> {
  using cleanup = new DisposableStack();
  const stopping = new AbortController();
  let received: NodeJS.Signals | undefined;
  const stop = (name: NodeJS.Signals): void => {
    received = name;
    stopping.abort();
  };
  for (const name of ["SIGINT", "SIGTERM", "SIGHUP"]) {
    process.once(name, stop);
    cleanup.defer(() => process.off(name, stop));
  }
  try {
    return await work(stopping.signal, cleanup.use(new Progress()));
  } catch (error) {
    if (!received) throw error;
    cleanup.dispose();
    console.error(`varve: Stopped by ${received}.`);
    process.exit(128 + constants.signals[received]);
  }
}
