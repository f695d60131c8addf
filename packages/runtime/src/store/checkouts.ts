import { KeyedQueue } from "../async/keyed-queue.ts";
import type { Blobs } from "./blobs.ts";
import type { Database } from "./database.ts";

/** A volume that this server writes, from when it takes it until the repository has all of that. */
export interface Checkout {
  readonly volumeId: string;
  readonly generation: number;
  readonly sizeMiB: number;
  /** Bottom first, and safe from power loss. */
  readonly layers: readonly string[];
  /** Layers that the writable layer was to be sealed as, and may have been. */
  readonly sealing: readonly string[];
  /** The drive whose writable layer holds the rest. */
  readonly drive?: { readonly machineId: string; readonly bay: number };
}

const ownerOf = (volumeId: string): string => `volume:${volumeId}`;

export class Checkouts {
  /** By volume. */
  readonly salvages = new KeyedQueue();
  readonly #database: Database;
  readonly #blobs: Blobs;

  constructor(database: Database, blobs: Blobs) {
    this.#database = database;
    this.#blobs = blobs;
  }

  get(volumeId: string): Checkout | undefined {
    return this.#select("where volume_id = ?", volumeId)[0];
  }

  all(): Checkout[] {
    return this.#select("");
  }

  /** With null, those that no machine has. */
  inMachine(machineId: string | null): Checkout[] {
    return this.#select("where machine_id is ?", machineId);
  }

  inBay(machineId: string, bay: number): Checkout | undefined {
    return this.inMachine(machineId).find(({ drive }) => drive?.bay === bay);
  }

  withLayer(blob: string): Checkout[] {
    return this.#select(
      "where volume_id in (select substr(owner, ?) from refs where blob = ?)",
      ownerOf("").length + 1,
      blob,
    );
  }

  save(checkout: Checkout): void {
    const { volumeId, drive, layers, sealing } = checkout;
    this.#database.transaction(() => {
      const sql = "insert or replace into checkouts values (?, ?, ?)";
      this.#database.run(sql, volumeId, drive?.machineId ?? null, JSON.stringify(checkout));
      this.#blobs.refer(ownerOf(volumeId), [...layers, ...sealing]);
    });
  }

  /** A merge may have changed the record since it was read, so changes are made to the one that is there now. */
  update(volumeId: string, change: (checkout: Checkout) => Partial<Checkout>): void {
    const checkout = this.get(volumeId);
    if (checkout) this.save({ ...checkout, ...change(checkout) });
  }

  delete(volumeId: string): void {
    this.#database.transaction(() => {
      this.#database.run("delete from checkouts where volume_id = ?", volumeId);
      this.#blobs.release(ownerOf(volumeId));
    });
  }

  #select(clause: string, ...values: (string | number | null)[]): Checkout[] {
    const rows = this.#database.all<{ body: string }>(`select body from checkouts ${clause}`, ...values);
    return rows.map(({ body }) => JSON.parse(body));
  }
}
