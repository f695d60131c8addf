import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect } from "vitest";
import { eventually } from "./guests.ts";
import { output, type RunOptions } from "./run.ts";

/** A shell in a tmux of its own, with 50 rows of 150 columns. */
export class Terminal implements AsyncDisposable {
  readonly #directory: string;
  readonly #env: RunOptions["env"];

  private constructor(directory: string, env: RunOptions["env"]) {
    this.#directory = directory;
    this.#env = env;
  }

  static async open(env: RunOptions["env"], shell = "sh"): Promise<Terminal> {
    const terminal = new Terminal(await mkdtemp(join(tmpdir(), "varve-tmux-")), env);
    await terminal.tmux("new-session", "-d", "-x", "150", "-y", "50", shell);
    return terminal;
  }

  tmux(...args: string[]): Promise<string> {
    return output("tmux", ["-S", join(this.#directory, "socket"), "-f", "/dev/null", ...args], { env: this.#env });
  }

  /** Takes text, and tmux's names for keys. */
  async press(...keys: string[]): Promise<void> {
    await this.tmux("send-keys", ...keys);
  }

  type(line: string): Promise<void> {
    return this.press(line, "Enter");
  }

  /** Waits until the screen matches. */
  sees(pattern: RegExp): Promise<RegExpMatchArray> {
    return eventually(async () => {
      const screen = await this.tmux("capture-pane", "-p", "-J");
      expect(screen).toMatch(pattern);
      return screen.match(pattern) as RegExpMatchArray;
    });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.tmux("kill-server");
    await rm(this.#directory, { recursive: true });
  }
}
