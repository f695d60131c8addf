import type { LayerLocation } from "@varve/oci-lazy";
import { type ByteSource, Layer, type SharedStack, Stack } from "@varve/overlaybd";
import { type Lease, Leases } from "./leases.ts";

/** Layers with keys that are equal only for the same bytes. */
export interface StackSpec {
  readonly key: string;
  readonly layers: readonly { readonly key: string; readonly location: LayerLocation }[];
  /** From the main thread, which reads and merges indexes so that no device waits for that. */
  readonly shared?: SharedStack;
}

/** Tells a layer from another that has taken its path. Unlike an inode or a time, it is the same for a copy. */
export function markOf({ uuid, blobSize }: Layer): string {
  return `${uuid} ${blobSize}`;
}

interface Opener {
  open(location: LayerLocation): Promise<ByteSource>;
}

interface OpenStack extends AsyncDisposable {
  readonly stack: Stack;
}

/** One thread's open layers and stacks, each open once however many devices lie on it. */
export class Stacks {
  readonly #opener: Opener;
  readonly #layers: Leases<Layer>;
  readonly #stacks: Leases<OpenStack>;

  constructor(opener: Opener, onError: (error: unknown) => void) {
    this.#opener = opener;
    this.#layers = new Leases(onError);
    this.#stacks = new Leases(onError);
  }

  get openLayers(): number {
    return this.#layers.held;
  }

  async acquire(spec: StackSpec): Promise<Lease<Stack>> {
    const lease = await this.#stacks.acquire(spec.key, () => this.#open(spec));
    return { value: lease.value.stack, [Symbol.dispose]: lease[Symbol.dispose] };
  }

  async #open({ layers, shared }: StackSpec): Promise<OpenStack> {
    await using held = new AsyncDisposableStack();
    const outcomes = await Promise.allSettled(
      layers.map(async ({ key, location }, index) => {
        const open = async () => Layer.open(await this.#opener.open(location), { shared: shared?.layers[index] });
        return held.use(await this.#layers.acquire(key, open)).value;
      }),
    );
    const opened = outcomes.map((outcome) => {
      if (outcome.status === "rejected") throw outcome.reason;
      return outcome.value;
    });
    const stack = held.use(await Stack.open(opened, { shared }));
    const owned = held.move();
    return { stack, [Symbol.asyncDispose]: () => owned.disposeAsync() };
  }
}
