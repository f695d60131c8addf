import { availableParallelism } from "node:os";
import { messageOf } from "@varve/native/portable";
import { allOrFirstFailure, within } from "../async/settle.ts";
import type { Content } from "../content.ts";
import type { AdmitOptions } from "../density/capacity.ts";
import { LaunchQueue } from "../density/launch-queue.ts";
import type { Guest } from "../guest/index.ts";
import type { Host } from "../machine/host.ts";
import { launch } from "../machine/launch.ts";
import type { Machine } from "../machine/machine.ts";
import type { StageTimer } from "../metrics/operations.ts";
import type { Settings } from "../model.ts";
import type { NetworkLink } from "../network/link.ts";
import type { Extension } from "./extension.ts";
import { identityOf, openLink } from "./identity.ts";

const LAUNCHES_PER_CORE = 2;
const WAKE_MS = 10_000;

export interface StartOptions extends AdmitOptions {
  readonly timed: StageTimer;
  /** Finishes a disk that has never been booted. */
  readonly afterFirstBoot?: (guest: Guest) => Promise<void>;
}

interface Preparation {
  readonly link: NetworkLink;
  readonly instanceId: string;
  readonly fresh: boolean;
  readonly undo: AsyncDisposableStack;
}

/** Gives a sandbox a running machine, with its network policy and its limits. */
export class Starter {
  readonly #host: Host;
  readonly #extension: Extension | undefined;
  readonly #launches = new LaunchQueue(LAUNCHES_PER_CORE * availableParallelism());

  constructor(host: Host, extension: Extension | undefined) {
    this.#host = host;
    this.#extension = extension;
  }

  async start(id: string, settings: Settings, content: Content, options: StartOptions): Promise<Machine> {
    const { capacity, background } = this.#host;
    const { timed } = options;
    const refuseAt = Date.now() + capacity.waitMs;
    await using undo = new AsyncDisposableStack();
    const place = undo.use(await timed("admission", () => capacity.admit(content.memoryMiB, options)));
    using _turn = await timed("queue", () => this.#launches.turn(refuseAt - Date.now(), options));
    background.signal.throwIfAborted();
    const prepare = (link: NetworkLink, instanceId: string): Promise<string[]> =>
      this.#prepare(id, settings, { link, instanceId, fresh: !content.memory, undo });
    const machine = undo.use(await launch(this.#host, content, { place, prepare, timed }));
    const [guest] = await allOrFirstFailure([
      timed("agent", () => machine.start(identityOf(id, settings, content))),
      settings.diskLimits && machine.vm.limitDisks(settings.diskLimits),
    ]);
    await options.afterFirstBoot?.(guest);
    if (!content.memory) await guest.startReclaim();
    undo.move();
    return machine;
  }

  /** Makes a pool's machine the sandbox of its own ID. Gives false, having freed it, if the VM is no good. */
  async wake(machine: Machine, settings: Settings): Promise<boolean> {
    await using undo = new AsyncDisposableStack();
    const { id, footprint, content, vm } = undo.use(machine);
    await this.#prepare(id, settings, { link: footprint.link, instanceId: id, fresh: false, undo });
    const wake = async (): Promise<void> => {
      if (settings.diskLimits) await vm.limitDisks(settings.diskLimits);
      await machine.wake(identityOf(id, settings, content).defaults.env);
    };
    try {
      await within(WAKE_MS, wake(), () => new Error("The VM did not wake."));
    } catch {
      return false;
    }
    undo.move();
    return true;
  }

  async announceStop(sandboxId: string, instanceId: string): Promise<void> {
    await this.#extension?.stopped({ sandboxId, instanceId }).catch((error) => {
      this.#host.logger.warn(
        { sandboxId },
        `The extension failed at the stop of sandbox ${sandboxId}: ${messageOf(error)}`,
      );
    });
  }

  /** What must be in force before the sandbox runs. Gives the arguments for its kernel, should it boot. */
  async #prepare(
    sandboxId: string,
    settings: Settings,
    { link, instanceId, fresh, undo }: Preparation,
  ): Promise<string[]> {
    await openLink(link, settings);
    const answer = await this.#extension?.starting({
      sandboxId,
      instanceId,
      fresh,
      networkNamespacePath: link.namespacePath,
      hostAddress: link.address,
      params: settings.extensionParams,
    });
    undo.defer(() => this.announceStop(sandboxId, instanceId));
    return [...(settings.bootArguments ?? []), ...(answer?.bootArguments ?? [])];
  }
}
