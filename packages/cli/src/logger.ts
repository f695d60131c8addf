import { type Logger, pino } from "pino";

/** Writes to standard error: sentences on a terminal, and lines of JSON elsewhere. */
export function createLogger(): Logger {
  // A log on a full disk must not end the server.
  process.stderr.on("error", () => {});
  if (!process.stderr.isTTY) return pino({ base: undefined }, process.stderr);
  const write = (line: string): void => {
    const { msg, err }: { msg: string; err?: { stack: string } } = JSON.parse(line);
    console.error(`varve: ${msg}${err ? `\n${err.stack}` : ""}`);
  };
  return pino({}, { write });
}
