import type { Jail } from "../jail/jail.ts";
import type { VmConsole } from "./vmm.ts";

/** The part of a VM that is its process. */
export class JailedVm {
  readonly pid: number;
  readonly exited: Promise<string>;
  protected readonly jail: Jail;
  readonly #console: VmConsole;

  constructor(jail: Jail, console: VmConsole) {
    this.pid = jail.pid;
    this.exited = jail.exited;
    this.jail = jail;
    this.#console = console;
  }

  console(): VmConsole {
    return this.#console;
  }

  kill(): Promise<void> {
    return this.jail.kill();
  }

  release(): void {
    this.jail.release();
  }
}
