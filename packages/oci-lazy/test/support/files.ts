import { createHash } from "node:crypto";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { expect, onTestFinished } from "vitest";

export const KIB = 1024;
export const MIB = 1024 * KIB;
export const GIB = 1024 * MIB;

/** Gives paths in a directory that lasts as long as the test. */
export function scratch(): (name?: string) => string {
  const directory = mkdtempSync(join(tmpdir(), "varve-image-"));
  onTestFinished(() => rmSync(directory, { recursive: true, force: true }));
  return (name = "") => join(directory, name);
}

/** Bytes that depend only on the seed, and do not compress. */
export function noise(length: number, seed = 0): Buffer {
  return createHash("shake128", { outputLength: length }).update(String(seed)).digest();
}

export function failure(code: string, message = /./): object {
  return { code, message: expect.stringMatching(message) };
}

export interface Descriptor {
  digest: string;
  size: number;
  mediaType?: string;
  annotations?: Record<string, string>;
  platform?: object;
}

export interface Manifest {
  mediaType: string;
  config: Descriptor;
  layers: Descriptor[];
}

/** Reads and changes an OCI layout with none of the product's code. */
export class Layout {
  readonly directory: string;

  constructor(directory: string) {
    this.directory = directory;
  }

  path({ digest }: { digest: string }): string {
    return join(this.directory, "blobs", ...digest.split(":"));
  }

  json<T>(descriptor: Descriptor): T {
    return JSON.parse(readFileSync(this.path(descriptor), "utf8"));
  }

  get entries(): Descriptor[] {
    return JSON.parse(readFileSync(join(this.directory, "index.json"), "utf8")).manifests;
  }

  set entries(manifests: Descriptor[]) {
    writeFileSync(join(this.directory, "index.json"), JSON.stringify({ schemaVersion: 2, manifests }));
  }

  /** Of the first image. */
  get manifest(): Manifest {
    return this.json(this.entries[0]);
  }

  add(document: object): Descriptor {
    const bytes = Buffer.from(JSON.stringify(document));
    const digest = `sha256:${createHash("sha256").update(bytes).digest("hex")}`;
    writeFileSync(this.path({ digest }), bytes);
    return { digest, size: bytes.length, mediaType: "mediaType" in document ? String(document.mediaType) : undefined };
  }

  editManifest(edit: (manifest: Manifest) => void): void {
    const manifest = this.manifest;
    edit(manifest);
    this.entries = [{ ...this.entries[0], ...this.add(manifest) }];
  }

  editConfig(fields: object): void {
    this.editManifest((manifest) => {
      const { digest, size } = this.add({ ...this.json<object>(manifest.config), ...fields });
      manifest.config = { ...manifest.config, digest, size };
    });
  }
}
