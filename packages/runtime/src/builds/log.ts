import { z } from "zod";

const OUTPUT_LINES_MAX = 20_000;
const OUTPUT_CHARACTERS_MAX = 2 * 2 ** 20;
const MESSAGE_CHARACTERS_MAX = 8192;

export const buildLogEntrySchema = z.object({
  at: z.number(),
  level: z.enum(["debug", "info", "warn", "error"]),
  message: z.string(),
  /** `base`, `finalize`, or a step's number from 1. */
  step: z.string().optional(),
});

export type BuildLogEntry = Readonly<z.infer<typeof buildLogEntrySchema>>;

/** Only ever grows, so that a reader's offset stays right. Commands' output is dropped past a limit, and says so. */
export class BuildLog {
  readonly entries: BuildLogEntry[] = [];
  /** What entries and a failure are put down to. */
  step = "base";
  #linesLeft = OUTPUT_LINES_MAX;
  #charactersLeft = OUTPUT_CHARACTERS_MAX;

  say(message: string, level: BuildLogEntry["level"] = "info"): void {
    // A copy, because a slice keeps alive all of the output that it was cut from.
    const own = Buffer.from(message.slice(0, MESSAGE_CHARACTERS_MAX)).toString();
    this.entries.push({ at: Date.now(), level, message: own, step: this.step });
  }

  readonly output = (line: string): void => {
    if (this.#linesLeft <= 0) return;
    this.say(line);
    this.#charactersLeft -= line.length;
    this.#linesLeft = this.#charactersLeft > 0 ? this.#linesLeft - 1 : 0;
    if (this.#linesLeft === 0) this.say("The log is full. Further output is shown only if its step fails.", "warn");
  };
}
