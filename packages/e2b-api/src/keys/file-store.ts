import { open, readFile, rename, writeFile } from "node:fs/promises";
import { dirname } from "node:path";
import { type Quota, RuntimeError } from "@varve/runtime";
import { z } from "zod";
import { teamName } from "./caller.ts";
import { type KeyRecord, type KeyStore, keyRecordSchema, quotaSchema } from "./store.ts";

const VERSION = 1;

const fileSchema = z.object({
  version: z.literal(VERSION, "is not this release's. Upgrade Varve"),
  keys: z.array(keyRecordSchema),
  quotas: z.array(quotaSchema.extend({ team: teamName })),
});

interface Contents {
  readonly keys: Map<string, KeyRecord>;
  readonly quotas: Map<string, Quota>;
}

async function read(path: string): Promise<Contents> {
  try {
    const { keys, quotas } = fileSchema.parse(JSON.parse(await readFile(path, "utf8")));
    return {
      keys: new Map(keys.map((key) => [key.id, key])),
      quotas: new Map(quotas.map(({ team, ...quota }) => [team, quota])),
    };
  } catch (cause) {
    const { code, message } = cause as NodeJS.ErrnoException;
    if (code === "ENOENT") return { keys: new Map(), quotas: new Map() };
    const reason =
      cause instanceof z.ZodError ? `${cause.issues[0].path.join(".")}: ${cause.issues[0].message}` : message;
    const mend = "Restore it from a backup, or remove it and make the teams' keys again.";
    throw new RuntimeError("UNKNOWN_FORMAT", `Cannot read ${path}: ${reason}. ${mend}`, { cause });
  }
}

async function write(path: string, { keys, quotas }: Contents): Promise<void> {
  const file: z.infer<typeof fileSchema> = {
    version: VERSION,
    keys: [...keys.values()],
    quotas: [...quotas].map(([team, quota]) => ({ team, ...quota })),
  };
  try {
    await writeFile(`${path}.new`, `${JSON.stringify(file, null, 2)}\n`, { mode: 0o600, flush: true });
  } catch (cause) {
    if (!["ENOSPC", "EDQUOT"].includes((cause as NodeJS.ErrnoException).code ?? "")) throw cause;
    throw new RuntimeError("STORAGE_FULL", `The disk that holds ${path} is full. Free some space.`, { cause });
  }
  await rename(`${path}.new`, path);
  await using directory = await open(dirname(path));
  await directory.sync();
}

/** One file, replaced whole. Its server must be its only writer. */
export class FileKeyStore implements KeyStore {
  readonly #path: string;
  #contents: Contents;
  #lastChange: Promise<unknown> = Promise.resolve();

  private constructor(path: string, contents: Contents) {
    this.#path = path;
    this.#contents = contents;
  }

  static async open(path: string): Promise<FileKeyStore> {
    return new FileKeyStore(path, await read(path));
  }

  get keys(): ReadonlyMap<string, KeyRecord> {
    return this.#contents.keys;
  }

  get quotas(): ReadonlyMap<string, Quota> {
    return this.#contents.quotas;
  }

  setKey(id: string, record: KeyRecord | undefined): Promise<void> {
    return this.#change(({ keys }) => (record ? keys.set(id, record) : keys.delete(id)));
  }

  changeQuota(team: string, change: (before: Quota) => Quota): Promise<void> {
    return this.#change(({ quotas }) => {
      const quota = change(quotas.get(team) ?? {});
      if (Object.values(quota).some((limit) => limit !== undefined)) quotas.set(team, quota);
      else quotas.delete(team);
    });
  }

  replace(contents: Contents): Promise<void> {
    return this.#change((next) => Object.assign(next, contents));
  }

  #change(edit: (contents: Contents) => void): Promise<void> {
    const change = this.#lastChange.then(async () => {
      const next = { keys: new Map(this.keys), quotas: new Map(this.quotas) };
      edit(next);
      await write(this.#path, next);
      this.#contents = next;
    });
    this.#lastChange = change.catch(() => {});
    return change;
  }
}
