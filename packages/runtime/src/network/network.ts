import { mkdir, readFile, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { NetworkNamespace } from "@varve/native";
import type { Logger } from "pino";
import { ifExists, namesIn } from "../host/files.ts";
import { ID_PATTERN, newId } from "../ids.ts";
import { NetworkLink } from "./link.ts";
import { createGuestNamespace } from "./namespace.ts";
import type { NetworkSettings } from "./settings.ts";

export interface NetworkOptions extends NetworkSettings {
  /** Its own, in the data directory. */
  readonly directory: string;
  readonly logger: Logger;
}

/** Gives machines their links. Disposal leaves those that machines hold, for the next server to adopt. */
export class Network implements AsyncDisposable {
  /** For the server's log. */
  readonly summary = "Guests have no network.";
  readonly #directory: string;
  readonly #links = new Map<string, NetworkLink>();

  private constructor(directory: string) {
    this.#directory = directory;
  }

  static async open({ directory }: NetworkOptions): Promise<Network> {
    await mkdir(directory, { recursive: true, mode: 0o700 });
    const network = new Network(directory);
    for (const name of (await namesIn(directory)).filter((name) => ID_PATTERN.test(name))) {
      const namespace = new NetworkNamespace(join(directory, name));
      const record = await ifExists(readFile(`${namespace.path}.json`, "utf8"));
      if (record) network.#own(JSON.parse(record).machineId, namespace);
      else await namespace.remove().then(() => rm(`${namespace.path}.json`, { force: true }));
    }
    return network;
  }

  /** The links that earlier servers left, by machine. Each needs `apply` again, or disposal. */
  adopt(): Map<string, NetworkLink> {
    return new Map(this.#links);
  }

  async take(machineId: string): Promise<NetworkLink> {
    const namespace = await createGuestNamespace(join(this.#directory, newId()));
    await writeFile(`${namespace.path}.json`, JSON.stringify({ version: 1, machineId }));
    return this.#own(machineId, namespace);
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await Promise.all([...this.#links.values()].map((link) => link.release()));
  }

  #own(machineId: string, namespace: NetworkNamespace): NetworkLink {
    const link = new NetworkLink(namespace, () => this.#links.delete(machineId));
    this.#links.set(machineId, link);
    return link;
  }
}
