import { appendFileSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { codeOf } from "../errors.ts";
import { RESOLVED_MAX, type ResolvedNames, resolvedNamesSchema } from "./policy.ts";
import { toNumber } from "./ranges.ts";
import { parseJson } from "./records.ts";

interface Entry {
  readonly name: string;
  readonly address: string;
  readonly number: number;
  allowed: boolean;
}

/**
 * The latest addresses that a guest was given. They have no expiry, since programs keep addresses for as long as they like,
 * and a paused guest's time stands still. Those of allowed names are also in a file, a JSON array a line, for the next server.
 */
export class Resolutions {
  readonly #path: string;
  readonly #entries = new Map<string, Entry>();
  #allows: (name: string, address: number) => boolean = () => true;
  #savedEntries = 0;

  constructor(path: string) {
    this.#path = path;
  }

  load(): void {
    try {
      for (const line of readFileSync(this.#path, "utf8").split("\n")) {
        this.#savedEntries += this.add(resolvedNamesSchema.safeParse(parseJson(line)).data ?? []).length;
      }
    } catch (error) {
      if (codeOf(error) !== "ENOENT") throw error;
    }
  }

  /** Gives those that are allowed, and new. */
  add(resolved: ResolvedNames): ResolvedNames {
    const added: ResolvedNames = [];
    for (const [name, address] of resolved) {
      const [key, number] = [`${name} ${address}`, toNumber(address)];
      const allowed = this.#allows(name, number);
      if (!this.#entries.delete(key) && allowed) added.push([name, address]);
      this.#entries.set(key, { name, address, number, allowed });
      if (this.#entries.size > RESOLVED_MAX) this.#entries.delete(this.#entries.keys().next().value ?? "");
    }
    return added;
  }

  /** Judges every entry anew. The others are kept, since a later policy may allow them. */
  allow(allows: (name: string, address: number) => boolean): void {
    this.#allows = allows;
    for (const entry of this.#entries.values()) entry.allowed = allows(entry.name, entry.number);
  }

  names(): ResolvedNames {
    return this.#allowed().map(({ name, address }) => [name, address]);
  }

  addresses(): Set<number> {
    return new Set(this.#allowed().map(({ number }) => number));
  }

  /** Adds to the file, or with nothing `added`, writes it anew. */
  save(added?: ResolvedNames): void {
    if (added && this.#savedEntries < 2 * RESOLVED_MAX) {
      appendFileSync(this.#path, `\n${JSON.stringify(added)}`);
      this.#savedEntries += added.length;
      return;
    }
    const names = this.names();
    if (names.length + this.#savedEntries === 0) return;
    writeFileSync(`${this.#path}.new`, JSON.stringify(names));
    renameSync(`${this.#path}.new`, this.#path);
    this.#savedEntries = names.length;
  }

  #allowed(): Entry[] {
    return [...this.#entries.values()].filter(({ allowed }) => allowed);
  }
}
