import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { end, VARVE } from "./run.ts";

/** A long-running `varve` command that keeps no state, such as a gateway. It is ready once it prints an `export` line. */
export class TestService implements AsyncDisposable {
  /** Its standard error, through every restart. */
  log = "";
  readonly #command: readonly string[];
  readonly #env: Record<string, string>;
  #child: ChildProcess | undefined;

  constructor(args: readonly string[], env: Record<string, string>, launcher: readonly string[] = []) {
    this.#command = [...launcher, VARVE, ...args];
    this.#env = env;
  }

  async launch(): Promise<this> {
    const [program, ...args] = this.#command;
    const child = spawn(program, args, { env: { ...process.env, ...this.#env }, stdio: ["ignore", "pipe", "pipe"] });
    this.#child = child;
    const closed = once(child, "close");
    child.stderr.setEncoding("utf8").on("data", (text: string) => {
      this.log += text;
    });
    for await (const line of createInterface({ input: child.stdout })) {
      if (!line.startsWith("export ")) continue;
      child.stdout.resume();
      return this;
    }
    await closed;
    throw new Error(`${this.#command.join(" ")} did not start:\n${this.log}`);
  }

  async signal(signal: NodeJS.Signals): Promise<void> {
    await end(this.#child, signal);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.signal("SIGTERM");
  }
}
