// The daemon's process: `main DIRECTORY SETTINGS`. It writes "ready", or why it cannot start, to descriptor 3.
import { closeSync, openSync, writeFileSync, writeSync } from "node:fs";
import { becomeIoFlusher, tryLock } from "@varve/native";
import { EXIT_DIRECTORY_HELD } from "../control/protocol.ts";
import { messageOf } from "../errors.ts";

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

const [directory, settingsJson] = process.argv.slice(2);
const directoryFd = openSync(directory, "r");
if (!tryLock(directoryFd)) process.exit(EXIT_DIRECTORY_HELD);
becomeIoFlusher();
attempt(() => writeFileSync("/proc/self/oom_score_adj", OOM_SCORE_ADJUSTMENT));

try {
  // Loaded only now, so that a daemon which finds the directory held ends quickly.
  const { pino } = await import("pino");
  const { loadSettings } = await import("./settings.ts");
  const { die, startDaemon } = await import("./daemon.ts");
  // A log on a full disk must not stop the devices.
  const log = pino({ base: { pid: process.pid } }, { write: (line) => attempt(() => writeSync(2, line)) });
  const settings = loadSettings(directory, settingsJson);
  await startDaemon({ directory, directoryFd, settings, log });
  settings.store();
  process.on("uncaughtException", (error) => {
    log.fatal({ err: error }, "ending, for the next daemon to recover");
    die();
  });
  report("ready");
} catch (error) {
  report(messageOf(error));
  process.exit(1);
}
