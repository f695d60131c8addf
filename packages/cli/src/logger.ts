import { type Level, type Logger, pino } from "pino";
import { printableText } from "./listing.ts";

interface Line {
  readonly msg?: string;
  readonly err?: { readonly stack?: string };
}

/** Other libraries' errors may carry whole requests, with their keys, so only these fields are written. */
function errorFields(error: unknown, depth = 0): object {
  if (!(error instanceof Error)) return { message: typeof error === "string" ? error : "Not an Error" };
  const { name: type, message, stack, code } = error as NodeJS.ErrnoException;
  const cause = error instanceof SuppressedError ? error.suppressed : error.cause;
  return { type, message, code, stack, cause: cause && depth < 4 ? errorFields(cause, depth + 1) : undefined };
}

/** Writes to standard error: sentences on a terminal, and lines of JSON elsewhere. */
export function createLogger(level: Level = "info"): Logger {
  // A log on a full disk must not end the server.
  process.stderr.on("error", () => {});
  const options = {
    level,
    base: undefined,
    timestamp: pino.stdTimeFunctions.isoTime,
    formatters: { level: (label: string) => ({ level: label }) },
    serializers: { err: (error: unknown) => errorFields(error) },
  };
  if (!process.stderr.isTTY) return pino(options, process.stderr);
  const write = (line: string): void => {
    const { msg, err, level: _level, time: _time, ...fields }: Line & Record<string, unknown> = JSON.parse(line);
    const pairs = Object.entries(fields).map(([name, value]) => ` ${name}=${JSON.stringify(value)}`);
    // The reason for a loss quotes the guest's console.
    console.error(printableText(`varve: ${msg}${pairs.join("")}${err?.stack ? `\n${err.stack}` : ""}`));
  };
  return pino(options, { write });
}
