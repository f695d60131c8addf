import { RuntimeError } from "../errors.ts";
import type { VolumeDocument } from "../repository/volumes.ts";

const HOLDERS_NAMED = 3;

export function volumeNotFound(reference: string): RuntimeError {
  const shown = JSON.stringify(reference.slice(0, 128));
  return new RuntimeError("NOT_FOUND", `The volume ${shown} was not found. See 'varve volume ls'.`);
}

export function volumeHeld(name: string, holders: VolumeDocument["holders"], rule: string): RuntimeError {
  const named = holders.slice(0, HOLDERS_NAMED).map(({ sandboxId }) => sandboxId);
  const others = holders.length > named.length ? ` and ${holders.length - named.length} more` : "";
  const how = holders.every(({ readOnly }) => readOnly) ? "read-only" : "for writing";
  const who = `${holders.length > 1 ? "sandboxes" : "sandbox"} ${named.join(", ")}${others}`;
  return new RuntimeError("CONFLICT", `The volume ${name} is mounted ${how} by ${who}. ${rule}`);
}

/** A state that passes by itself, and is worth waiting out. */
export class VolumeBusy extends RuntimeError {
  constructor(name: string, why: string) {
    super("UNAVAILABLE", `The volume ${name} is busy: ${why}.`);
  }
}
