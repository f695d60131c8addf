import { mkdtempDisposable } from "node:fs/promises";
import { connect, createServer, type Socket } from "node:net";
import { join } from "node:path";
import { pipeline } from "node:stream";
import { setTimeout } from "node:timers/promises";
import { writeOciLayout } from "@varve/oci-lazy";
import type { Registry } from "../packages/oci-lazy/test/support/registry.ts";
import { busybox, layer } from "../test/support/layers.ts";
import type { TestNetwork } from "../test/support/network.ts";
import { output, VARVE } from "../test/support/run.ts";
import { bytesOf, type Contents, DISK } from "./contents.ts";

export interface Image {
  readonly reference: string;
  readonly contents: Contents;
}

/** A real registry, which the server reaches through a relay that can be cut. */
export class Images {
  readonly host: string;
  readonly #directory: string;
  readonly #connections = new Set<Socket>();
  #isCut = false;

  constructor(registry: Registry, network: TestNetwork, directory: string) {
    this.host = registry.host;
    this.#directory = directory;
    const relay = createServer((near) => {
      if (this.#isCut) return void near.resetAndDestroy();
      this.#connections.add(near);
      pipeline(near, connect(registry.port, "127.0.0.1"), near, () => this.#connections.delete(near));
    });
    network.serve(network.host, registry.port, relay);
  }

  /** Pushes an image that no cache has. A lazy one is in overlaybd's format, so its guests read from the registry. */
  async push(seed: number, lazy: boolean): Promise<Image> {
    await using layout = await mkdtempDisposable(join(this.#directory, "image-"));
    const path = `${DISK}/from-image`;
    const layers = [busybox(), layer({ [path.slice(1)]: bytesOf(seed) })];
    await writeOciLayout(layout.path, { layers, config: { env: ["PATH=/bin"] } });
    const reference = `${this.host}/soak:${seed}`;
    const ends = [`oci:${layout.path}`, `docker://${reference}`];
    if (lazy) await output(VARVE, ["image", "convert", ...ends]);
    else await output("skopeo", ["copy", "--preserve-digests", "--dest-tls-verify=false", ...ends]);
    return { reference, contents: new Map([[path, seed]]) };
  }

  async cutOff(lastingMs: number): Promise<void> {
    this.#isCut = true;
    for (const connection of this.#connections) connection.destroy();
    await setTimeout(lastingMs);
    this.#isCut = false;
  }
}
