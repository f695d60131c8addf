import { statSync } from "node:fs";
import { resolve } from "node:path";
import { RuntimeError } from "../errors.ts";
import { parseS3Address, S3_ADDRESS_FORM, type S3Address } from "../repository/s3-address.ts";
import { isVolumeName } from "../repository/volumes.ts";
import { DEFAULT_TEAM } from "../snapshots/details.ts";

/** `[TEAM/]NAME=DIRECTORY`, or `[TEAM/]NAME=s3://BUCKET[/PREFIX][?endpoint=URL&region=NAME]`. */
export type WorkspaceOption = string;

export type Location = { readonly directory: string } | S3Address;

export const workspaceKey = (team: string, name: string): string => `${team}/${name}`;

function locationOf(name: string, text: string): Location {
  if (!text.startsWith("s3://")) {
    const directory = resolve(text);
    if (statSync(directory, { throwIfNoEntry: false })?.isDirectory()) return { directory };
    throw new RuntimeError("BAD_REQUEST", `The workspace ${name} needs a directory, and ${directory} is none.`);
  }
  const address = parseS3Address(text);
  if (address) return address;
  const form = `${S3_ADDRESS_FORM}, with credentials in the environment`;
  throw new RuntimeError("BAD_REQUEST", `The workspace ${name} must have the form ${form}.`);
}

/** By `workspaceKey`. */
export function parseWorkspaces(options: readonly WorkspaceOption[]): Map<string, Location> {
  const workspaces = new Map<string, Location>();
  for (const option of options) {
    const [, team = DEFAULT_TEAM, name = "", place] = /^(?:([^/=]+)\/)?([^/=]+)=(.+)$/s.exec(option) ?? [];
    if (!isVolumeName(name)) {
      throw new RuntimeError(
        "BAD_REQUEST",
        "A workspace is [TEAM/]NAME=DIRECTORY or [TEAM/]NAME=s3://BUCKET[/PREFIX].",
      );
    }
    const key = workspaceKey(team, name);
    if (workspaces.has(key)) throw new RuntimeError("BAD_REQUEST", `Two workspaces have the name ${key}.`);
    workspaces.set(key, locationOf(name, place));
  }
  return workspaces;
}
