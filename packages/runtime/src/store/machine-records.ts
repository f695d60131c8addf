import { blobsOf, type Content } from "../content.ts";
import type { Blobs } from "./blobs.ts";
import type { Database } from "./database.ts";

/** What it takes to adopt a VM. */
export interface MachineRecord {
  readonly id: string;
  /** What its next capture stacks on. The disk's layers may be a step behind the block daemon's. */
  readonly content: Content;
  /** The memory layers that it mapped at launch. */
  readonly mapped: readonly string[];
}

export class MachineRecords {
  readonly #database: Database;
  readonly #blobs: Blobs;
  readonly #unsaved = new Map<string, MachineRecord>();

  constructor(database: Database, blobs: Blobs) {
    this.#database = database;
    this.#blobs = blobs;
  }

  get(id: string): MachineRecord | undefined {
    const unsaved = this.#unsaved.get(id);
    if (unsaved) return unsaved;
    const row = this.#database.get<{ body: string }>("select body from machines where id = ?", id);
    return row && { id, ...JSON.parse(row.body) };
  }

  /** Pins the machine's blobs and `alsoPinned`, and no others. */
  save({ id, content, mapped }: MachineRecord, alsoPinned: readonly string[] = []): void {
    this.#database.transaction(() => {
      this.#database.run("insert or replace into machines values (?, ?)", id, JSON.stringify({ content, mapped }));
      this.#blobs.refer(id, [...blobsOf(content), ...mapped, ...alsoPinned], { pins: true });
    });
    this.#unsaved.delete(id);
  }

  /** Has `get` give a record that is not saved yet, until one is. Its blobs must be pinned already. */
  keepUnsaved(record: MachineRecord): void {
    this.#unsaved.set(record.id, record);
  }

  isUnsaved(id: string): boolean {
    return this.#unsaved.has(id);
  }

  delete(id: string): void {
    this.#database.transaction(() => {
      this.#database.run("delete from machines where id = ?", id);
      this.#blobs.release(id);
    });
    this.#unsaved.delete(id);
  }

  /** Deletes every other machine's record, and ends every lease. */
  keepOnly(ids: readonly string[]): void {
    this.#database.transaction(() => {
      this.#database.run("delete from machines where id not in (select value from json_each(?))", JSON.stringify(ids));
      this.#blobs.releasePinsExcept(ids);
    });
  }
}
