import { access } from "node:fs/promises";
import { dirname, join, resolve } from "node:path";
import type { ByteSource } from "./byte-source.ts";
import { invalidArgument, OverlaybdError } from "./errors.ts";
import { openFile } from "./io/local-file.ts";
import { readBytes } from "./io/sources.ts";
import { LAYERS_MAX, tooManyLayers } from "./limits.ts";
import { turboOciRefusal } from "./turbo-oci.ts";

const CONFIG_BYTES_MAX = 1024 * 1024;
/** In the order in which upstream looks for them. */
const BLOB_NAMES = ["overlaybd.commit", ".commit", "overlaybd.sealed"];
const TURBO_OCI_KEYS = ["targetFile", "targetDigest", "gzipIndex", "target"];

/** A layer that is not on this machine. */
export interface RemoteLayer {
  readonly url: string;
  readonly digest: string;
  readonly size: number;
}

export interface ImageConfig {
  /** Bottom first: a path, or where to fetch the layer. The acceleration layer is not among them. */
  readonly lowers: readonly (string | RemoteLayer)[];
  /** The writable layer, which a stack reads as its top layer. */
  readonly upper?: string | { readonly data: string; readonly index: string };
  /** The path of the acceleration layer's prefetch trace. */
  readonly trace?: string;
}

/** An object of the file. Every key is optional, and upstream's tools write absent ones as empty or null. */
class Section {
  readonly label: string;
  readonly #path: string;
  readonly #fields: Map<string, unknown>;

  constructor(path: string, label: string, value: unknown) {
    this.label = label;
    this.#path = path;
    if (typeof value !== "object" || Array.isArray(value)) throw this.error("must be an object");
    this.#fields = new Map(Object.entries(value ?? {}));
  }

  error(problem: string): OverlaybdError {
    return new OverlaybdError("OVERLAYBD_CORRUPT", `In ${this.#path}, ${this.label} ${problem}.`);
  }

  get(key: string): unknown {
    return this.#fields.get(key) ?? undefined;
  }

  text(key: string): string | undefined {
    const value = this.get(key) ?? "";
    if (typeof value !== "string" || value.includes("\0")) throw this.error(`must have text as its "${key}"`);
    return value || undefined;
  }

  path(key: string): string | undefined {
    const value = this.text(key);
    return value && resolve(dirname(this.#path), value);
  }

  refuseTurboOci(): void {
    if (TURBO_OCI_KEYS.some((key) => this.text(key))) throw turboOciRefusal(`In ${this.#path}, ${this.label}`);
  }
}

async function readJson(file: ByteSource): Promise<unknown> {
  if (file.size > CONFIG_BYTES_MAX) throw invalidArgument(`${file.name} is over 1 MiB, too long for a config.v1.json.`);
  const text = (await readBytes(file, 0, file.size)).toString();
  try {
    return JSON.parse(text.replace(/^\uFEFF/, ""));
  } catch (cause) {
    const reason = cause instanceof Error ? cause.message : String(cause);
    throw new OverlaybdError("OVERLAYBD_CORRUPT", `${file.name} is not JSON: ${reason}.`, { cause });
  }
}

async function locate(lower: Section, blobUrl: string | undefined): Promise<string | RemoteLayer> {
  lower.refuseTurboOci();
  const directory = lower.path("dir");
  const candidates = [lower.path("file"), ...BLOB_NAMES.map((name) => directory && join(directory, name))];
  for (const path of candidates) {
    if (
      path &&
      (await access(path).then(
        () => true,
        () => false,
      ))
    )
      return path;
  }
  const [base, digest, size] = [lower.text("repoBlobUrl") ?? blobUrl, lower.text("digest"), lower.get("size")];
  if (!base || !digest) {
    const local = lower.path("file") ?? directory;
    throw lower.error(
      `has ${local ? `no layer at ${local}` : 'no "file" or "dir"'}, and no "repoBlobUrl" and "digest" to fetch one`,
    );
  }
  if (!/^[a-z0-9]+:[0-9a-f]+$/.test(digest)) throw lower.error('has a "digest" that is none');
  if (typeof size !== "number" || !Number.isSafeInteger(size) || size <= 0)
    throw lower.error('needs its "size" in bytes');
  return { url: `${base.replace(/\/$/, "")}/${digest}`, digest, size };
}

/** Reads upstream's `config.v1.json` and finds its layers. Relative paths count from the file's directory. */
export async function readImageConfig(path: string): Promise<ImageConfig> {
  await using file = await openFile(path);
  const config = new Section(path, "the top level", await readJson(file));
  const items = config.get("lowers") ?? [];
  if (!Array.isArray(items)) throw config.error('must have a list as its "lowers"');
  const sections = items.map((item, i) => new Section(path, `lowers[${i}]`, item));
  const acceleration = config.get("accelerationLayer") === true ? sections.pop()?.path("dir") : undefined;
  if (sections.length > LAYERS_MAX) throw tooManyLayers(sections.length);
  const upper = new Section(path, '"upper"', config.get("upper") ?? {});
  upper.refuseTurboOci();
  const [data, index] = [upper.path("data"), upper.path("index")];
  const lowers: (string | RemoteLayer)[] = [];
  for (const section of sections) lowers.push(await locate(section, config.text("repoBlobUrl")));
  return {
    lowers,
    // Only AgentENV's sparse mode does without an index file. Upstream ignores an upper that lacks one.
    upper: data && index ? { data, index } : upper.text("mode") === "sparse" ? data : undefined,
    trace: acceleration && join(acceleration, "trace"),
  };
}
