import { RuntimeError } from "../errors.ts";
import { Guest, type ProcessDefaults } from "../guest/index.ts";
import type { Vm } from "../vmm/vmm.ts";

/** Enough for an emulated boot on a busy host, or a restore over a slow network. */
const ANSWER_MS = 120_000;

export interface Identity {
  readonly hostname: string;
  readonly defaults: ProcessDefaults;
}

/** The channel to a VM's agent, opened again if the guest breaks it. */
export class AgentLink {
  readonly #vm: Vm;
  readonly #hostname: string;
  /** Each connection reads this one object whenever it starts a process. */
  readonly #defaults: { -readonly [Key in keyof ProcessDefaults]: ProcessDefaults[Key] };
  readonly #closed = new AbortController();
  #isNew: boolean;
  #guest: Promise<Guest> | undefined;

  constructor(vm: Vm, identity: Identity, { adopted = false } = {}) {
    this.#isNew = !adopted;
    this.#vm = vm;
    this.#hostname = identity.hostname;
    this.#defaults = { ...identity.defaults };
  }

  setEnvironment(env: Record<string, string>): void {
    this.#defaults.env = env;
  }

  /** The guest has the right clock and host name, and a reseeded random generator, once this resolves. */
  guest(): Promise<Guest> {
    if (this.#closed.signal.aborted) return Promise.reject(this.#closed.signal.reason);
    if (this.#guest) return this.#guest;
    const forget = (): void => {
      this.#guest = undefined;
    };
    this.#guest = this.#connect();
    this.#guest.then((guest) => guest.closed).then(forget, forget);
    return this.#guest;
  }

  /** Ends every stream with `reason`. The guest's processes go on. */
  close(reason: RuntimeError): void {
    this.#closed.abort(reason);
    this.#guest?.then(
      (guest) => guest.close(reason),
      () => {},
    );
  }

  async #connect(): Promise<Guest> {
    const late = new AbortController();
    const message = `The guest's agent did not answer within ${ANSWER_MS / 1000} s.`;
    using _timer = setTimeout(() => late.abort(new RuntimeError("VM_FAILED", message)), ANSWER_MS);
    const signal = AbortSignal.any([this.#closed.signal, late.signal]);
    const socket = await this.#vm.connectAgent();
    try {
      const guest = await Guest.connect(socket, {
        hostname: this.#hostname,
        defaults: this.#defaults,
        reseed: this.#isNew,
        signal,
      });
      this.#isNew = false;
      return guest;
    } catch (error) {
      socket.destroy();
      throw signal.aborted ? signal.reason : error;
    }
  }
}
