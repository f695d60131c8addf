import { appendFileSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { codeOf } from "@varve/native/portable";
import { RESOLVED_MAX, type ResolvedNames, resolvedNamesSchema } from "./policy.ts";
import { toNumber } from "./ranges.ts";
import { parseJson } from "./records.ts";

interface Entry {
  readonly name: string;
  readonly address: string;
  readonly number: number;
  readonly isListed: boolean;
  readonly isPermitted: boolean;
}

interface Judge {
  /** The tenant's say, which decides what is kept for later links. */
  lists(name: string): boolean;
  /** The operator's say, which may differ under the next server. */
  permits(address: number): boolean;
}

/**
 * The latest addresses that a guest was given. They have no expiry, since programs keep addresses for as long as they like,
 * and a paused guest's time stands still. Those of listed names are also in a file, a JSON array a line, for the next server.
 */
export class Resolutions {
  readonly #path: string;
  readonly #entries = new Map<string, Entry>();
  #judge: Judge = { lists: () => true, permits: () => false };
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

  /** Gives those that are listed, and new. */
  add(resolved: ResolvedNames): ResolvedNames {
    const added: ResolvedNames = [];
    for (const [name, address] of resolved) {
      const [key, entry] = [`${name} ${address}`, this.#entryFor(name, address)];
      if (!this.#entries.delete(key) && entry.isListed) added.push([name, address]);
      this.#entries.set(key, entry);
      if (this.#entries.size > RESOLVED_MAX) this.#entries.delete(this.#entries.keys().next().value ?? "");
    }
    return added;
  }

  /** Judges every entry anew. Those not listed are kept, since a later policy may list them. */
  judge(judge: Judge): void {
    this.#judge = judge;
    for (const [key, { name, address }] of this.#entries) this.#entries.set(key, this.#entryFor(name, address));
  }

  names(): ResolvedNames {
    return this.#listed().map(({ name, address }) => [name, address]);
  }

  addresses(): Set<number> {
    return new Set(this.#listed().flatMap(({ number, isPermitted }) => (isPermitted ? number : [])));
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

  #entryFor(name: string, address: string): Entry {
    const number = toNumber(address);
    return { name, address, number, isListed: this.#judge.lists(name), isPermitted: this.#judge.permits(number) };
  }

  #listed(): Entry[] {
    return [...this.#entries.values()].filter(({ isListed }) => isListed);
  }
}
