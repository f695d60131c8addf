interface Removable {
  remove(): Promise<void>;
}

/**
 * Devices made ahead of need. None comes back: a detached device is removed and a new one made, so none can show its
 * last user's data.
 */
export class WarmPool<Device extends Removable> implements AsyncDisposable {
  readonly #create: () => Promise<Device>;
  readonly #spares: Device[] = [];
  #size: number;
  #filling: Promise<void> | undefined;
  #refused = false;

  constructor(size: number, create: () => Promise<Device>) {
    this.#size = size;
    this.#create = create;
  }

  /** With no spare, it asks the kernel once, and passes a refusal on. */
  async take(): Promise<Device> {
    if (this.#spares.length === 0) await this.#filling;
    const spare = this.#spares.pop();
    if (spare) return spare;
    const device = await this.#create();
    this.#refused = false;
    return device;
  }

  /** Makes one spare, or says why the kernel can't. */
  async prove(): Promise<void> {
    this.#spares.push(await this.#create());
  }

  /** Makes spares in the background. After a refusal it makes none until `take` has found that the kernel has room. */
  fill(): void {
    if (this.#filling || this.#refused || this.#spares.length >= this.#size) return;
    this.#filling = this.#create()
      .then(
        (device) => void this.#spares.push(device),
        () => {
          this.#refused = true;
        },
      )
      .then(() => {
        this.#filling = undefined;
        this.fill();
      });
  }

  async [Symbol.asyncDispose](): Promise<void> {
    this.#size = 0;
    await this.#filling;
    await Promise.all(this.#spares.splice(0).map((device) => device.remove()));
  }
}
