import { stripVTControlCharacters } from "node:util";
import { LRUCache } from "lru-cache";
import type { Logger } from "pino";
import type { GuestMetrics } from "../guest/index.ts";
import { isOutput, type LogEntry, MESSAGE_CHARACTERS_MAX, type SandboxLogs } from "../store/logs.ts";

const CONSOLE_LINES_PER_SECOND = 100;
const DROPPING = `[more than ${CONSOLE_LINES_PER_SECOND} lines in a second: the rest are dropped]`;
const SAMPLES_MAX = 720;
/** Of all sandboxes together. Those used longest ago go first. */
const ALL_SAMPLES_MAX = 500_000;

export interface MetricsSample extends GuestMetrics {
  readonly at: number;
}

/** What is noted of each sandbox: its log, which lasts, and its latest metrics, which end with the server. */
export class Journal {
  readonly #logs: SandboxLogs;
  readonly #logger: Logger;
  readonly #samples = new LRUCache<string, readonly MetricsSample[]>({
    maxSize: ALL_SAMPLES_MAX,
    sizeCalculation: ({ length }) => length,
  });

  constructor(logs: SandboxLogs, logger: Logger) {
    this.#logs = logs;
    this.#logger = logger;
  }

  /** An event goes to the server's log too. What a guest says never does. */
  log(
    id: string,
    message: string,
    { level = "info", fields = {} }: Partial<Pick<LogEntry, "level" | "fields">> = {},
  ): void {
    this.#logs.append(id, { at: Date.now(), level, message, fields });
    if (!isOutput({ fields })) this.#logger[level]({ sandboxId: id, ...fields }, message);
  }

  /** Gives a listener for a guest's console, which logs its lines. Past a limit for each second, it logs that it drops them. */
  consoleOf(id: string): (text: string) => void {
    const output = { fields: { source: "console" } };
    let unfinished = "";
    let second = { at: 0, lines: 0 };
    return (text) => {
      if (Date.now() - second.at >= 1000) second = { at: Date.now(), lines: 0 };
      const all = unfinished + text;
      const end = all.lastIndexOf("\n");
      unfinished = all.slice(end + 1, end + 1 + MESSAGE_CHARACTERS_MAX);
      if (end < 0) return;
      for (const line of all.slice(0, end).split("\n", CONSOLE_LINES_PER_SECOND + 1 - second.lines)) {
        const plain = stripVTControlCharacters(line.slice(0, MESSAGE_CHARACTERS_MAX)).replace(/\p{Cc}/gu, "");
        if (++second.lines > CONSOLE_LINES_PER_SECOND) this.log(id, DROPPING, output);
        else if (plain.trim() !== "") this.log(id, plain, output);
      }
    };
  }

  sample(id: string, metrics: GuestMetrics): void {
    this.#samples.set(id, [...this.samples(id).slice(1 - SAMPLES_MAX), { ...metrics, at: Date.now() }]);
  }

  entries(id: string): readonly LogEntry[] {
    return this.#logs.entries(id);
  }

  samples(id: string): readonly MetricsSample[] {
    return this.#samples.get(id) ?? [];
  }

  forget(id: string): void {
    this.#logs.forget(id);
    this.#samples.delete(id);
  }
}
