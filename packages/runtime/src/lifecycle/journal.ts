import { stripVTControlCharacters } from "node:util";
import { LRUCache } from "lru-cache";
import type { GuestMetrics } from "../guest/index.ts";

const ENTRIES_MAX = 1000;
const MESSAGE_CHARACTERS_MAX = 500;
const CONSOLE_LINES_PER_SECOND = 100;
const SAMPLES_MAX = 720;
/** Of all sandboxes together. The least recently used journal goes first. */
const ITEMS_MAX = 500_000;

export interface LogEntry {
  readonly at: number;
  readonly level: "debug" | "info" | "warn" | "error";
  readonly message: string;
  readonly fields: Readonly<Record<string, string>>;
}

export interface MetricsSample extends GuestMetrics {
  readonly at: number;
}

interface Pages {
  readonly entries: LogEntry[];
  readonly samples: MetricsSample[];
}

function append<T>(items: T[], item: T, limit: number): void {
  if (items.push(item) > limit) items.shift();
}

/** Each sandbox's latest log entries and metrics. They are in memory, and end with the server. */
export class Journal {
  readonly #pages = new LRUCache<string, Pages>({
    maxSize: ITEMS_MAX,
    sizeCalculation: ({ entries, samples }) => 1 + entries.length + samples.length,
  });

  log(
    id: string,
    message: string,
    { level = "info", fields = {} }: Partial<Pick<LogEntry, "level" | "fields">> = {},
  ): void {
    this.#change(id, ({ entries }) => {
      // Readers page by time, so no two entries share one.
      const at = Math.max(Date.now(), (entries.at(-1)?.at ?? 0) + 1);
      append(entries, { at, level, message: message.slice(0, MESSAGE_CHARACTERS_MAX), fields }, ENTRIES_MAX);
    });
  }

  /** Gives a listener for a guest's console, which logs its lines. Past a limit for each second, they are dropped. */
  consoleOf(id: string): (text: string) => void {
    let unfinished = "";
    let second = { at: 0, lines: 0 };
    return (text) => {
      if (Date.now() - second.at >= 1000) second = { at: Date.now(), lines: 0 };
      if (second.lines >= CONSOLE_LINES_PER_SECOND) return;
      const lines = (unfinished + text).split("\n");
      unfinished = (lines.pop() ?? "").slice(0, MESSAGE_CHARACTERS_MAX);
      for (const line of lines.slice(0, CONSOLE_LINES_PER_SECOND - second.lines)) {
        second.lines++;
        const plain = stripVTControlCharacters(line.slice(0, MESSAGE_CHARACTERS_MAX)).replace(/\p{Cc}/gu, "");
        if (plain.trim() !== "") this.log(id, plain, { fields: { source: "console" } });
      }
    };
  }

  sample(id: string, metrics: GuestMetrics): void {
    this.#change(id, ({ samples }) => append(samples, { ...metrics, at: Date.now() }, SAMPLES_MAX));
  }

  entries(id: string): readonly LogEntry[] {
    return this.#pages.get(id)?.entries ?? [];
  }

  samples(id: string): readonly MetricsSample[] {
    return this.#pages.get(id)?.samples ?? [];
  }

  forget(id: string): void {
    this.#pages.delete(id);
  }

  #change(id: string, change: (pages: Pages) => void): void {
    const pages = this.#pages.get(id) ?? { entries: [], samples: [] };
    change(pages);
    // A new object, or the cache would keep the old size.
    this.#pages.set(id, { ...pages });
  }
}
