// The daemon's process: `main DIRECTORY`. It writes "ready", or why it cannot start, to descriptor 3.
import { closeSync, openSync, writeFileSync, writeSync } from "node:fs";
import { flushCompileCache } from "node:module";
import { becomeIoFlusher, tryLock } from "@varve/native";
import { messageOf } from "@varve/native/portable";
import { EXIT_DIRECTORY_HELD } from "../control/protocol.ts";
import { loadSettings } from "../control/settings.ts";
import { Records } from "./records.ts";
import { DeviceWorker } from "./workers.ts";

const REPORT_FD = 3;
/** Killing the daemon would pause every device, and free little. */
const OOM_SCORE_ADJUSTMENT = "-900";

function attempt(work: () => void): void {
  try {
    work();
  } catch {
    // Each caller can do without.
  }
}

/** The client that started the daemon may have died. */
function report(text: string): void {
  attempt(() => writeSync(REPORT_FD, text));
  closeSync(REPORT_FD);
}

const [directory] = process.argv.slice(2);
const directoryFd = openSync(directory, "r");
if (!tryLock(directoryFd)) process.exit(EXIT_DIRECTORY_HELD);
becomeIoFlusher();
attempt(() => writeFileSync("/proc/self/oom_score_adj", OOM_SCORE_ADJUSTMENT));

try {
  const settings = loadSettings(directory);
  const records = new Records(directory);
  const survivors = records.load();
  // A device stays with its worker, whose arena holds its requests.
  const count = survivors.reduce((most, { device }) => Math.max(most, device.worker + 1), settings.workers);
  const workers = Array.from({ length: count }, () => new DeviceWorker());
  // Loading code is most of a recovery's pause, so this thread does it beside the workers.
  const [{ pino }, { die, startDaemon }] = await Promise.all([import("pino"), import("./daemon.ts")]);
  // A log on a full disk must not stop the devices.
  const log = pino({ base: { pid: process.pid } }, { write: (line) => attempt(() => writeSync(2, line)) });
  await startDaemon({ directory, directoryFd, settings, records, survivors, workers, log });
  process.on("uncaughtException", (error) => {
    log.fatal({ err: error }, "ending, for the next daemon to recover");
    die();
  });
  report("ready");
  // Node would write it on a clean exit, which the daemon never makes.
  flushCompileCache();
} catch (error) {
  report(messageOf(error));
  process.exit(1);
}
