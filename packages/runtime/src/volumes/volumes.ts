import { formatLayer } from "@varve/oci-lazy";
import { RuntimeError } from "../errors.ts";
import { OPEN_DIRECTORY } from "../guest/mounts.ts";
import { newId, newToken } from "../ids.ts";
import type { Host } from "../machine/host.ts";
import { isVolumeName, type VolumeDocument, type VolumeName } from "../repository/volumes.ts";
import type { Templates } from "../snapshots/templates.ts";
import type { WorkspaceOption } from "../workspaces/options.ts";
import { Workspaces } from "../workspaces/workspaces.ts";
import { type ContentRequest, type Occupants, VolumeContent } from "./content.ts";
import { volumeHeld, volumeNotFound } from "./errors.ts";
import { abandon, type FateOf, releaseServer } from "./fencing.ts";
import type { VolumeFiles } from "./files.ts";
import { Helpers } from "./helpers.ts";
import { Ledger } from "./ledger.ts";
import { VolumeMounts } from "./mounts.ts";
import { Upkeep } from "./upkeep.ts";

const SIZE_MIB = { default: 64 * 1024, min: 128, max: 2 * 1024 * 1024 };

export interface VolumeInfo {
  readonly id: string;
  readonly name: string;
  readonly team: string;
  /** Gives its bearer the volume's content. */
  readonly token: string;
  readonly createdAt: number;
  readonly sizeMiB: number;
  /** What its published layers take in the repository. */
  readonly storedBytes: number;
  /** The repository has all of it. That is never so while a running sandbox writes it. */
  readonly published: boolean;
  readonly holders: readonly { readonly sandboxId: string; readonly readOnly: boolean }[];
}

interface Parts {
  readonly host: Host;
  readonly templates: Templates;
  readonly occupants: Occupants;
  readonly workspaces: readonly WorkspaceOption[];
}

function describe({ id, name, team, token, createdAt, sizeMiB, layers, holders, openOn }: VolumeDocument): VolumeInfo {
  return {
    ...{ id, name, team, token, createdAt, sizeMiB },
    storedBytes: layers.reduce((sum, { size }) => sum + size, 0),
    published: openOn === undefined,
    holders: holders.map(({ sandboxId, readOnly }) => ({ sandboxId, readOnly })),
  };
}

/** The repository's volumes: file systems that outlive sandboxes. docs/volumes.md has the rules. */
export class Volumes implements AsyncDisposable {
  /** @internal */
  readonly mounts: VolumeMounts;
  readonly #host: Host;
  readonly #ledger: Ledger;
  readonly #helpers: Helpers;
  readonly #content: VolumeContent;
  readonly #upkeep: Upkeep;
  readonly #workspaces: Workspaces;

  /** @internal */
  constructor({ host, templates, occupants, workspaces }: Parts) {
    this.#host = host;
    this.#ledger = new Ledger(host);
    this.#helpers = new Helpers(host, templates, this.#ledger);
    this.#content = new VolumeContent(host, this.#ledger, this.#helpers, occupants);
    this.#upkeep = new Upkeep(host, this.#ledger, (id) => this.#content.writerOf(id));
    this.#workspaces = new Workspaces(host, workspaces);
    this.mounts = new VolumeMounts(host, this.#ledger, this.#helpers, this.#workspaces);
  }

  /** @internal Once the running sandboxes are adopted. */
  start(): void {
    this.#upkeep.start();
    this.#workspaces.finishUploads();
  }

  /** The size is rounded up to a multiple of 128 MiB. Only what is written takes room. */
  async create(request: {
    readonly team: string;
    readonly name: string;
    readonly sizeMiB?: number;
  }): Promise<VolumeInfo> {
    const { team, name, sizeMiB = SIZE_MIB.default } = request;
    const { blobs, transfers, repository } = this.#host.store;
    const { documents } = this.#ledger;
    if (!isVolumeName(name))
      throw new RuntimeError("BAD_REQUEST", 'A volume\'s name has 1 to 128 letters, digits, "-" and "_".');
    if (!(sizeMiB >= SIZE_MIB.min && sizeMiB <= SIZE_MIB.max)) {
      throw new RuntimeError("BAD_REQUEST", "A volume holds from 128 MiB to 2 TiB.");
    }
    const taken = (what: string): RuntimeError =>
      new RuntimeError("CONFLICT", `A ${what} has the name ${name}. Choose another.`);
    if (this.#workspaces.has(team, name)) throw taken("shared workspace");
    await repository.checkIdentity();
    let version = await documents.byName({ team, name });
    if (version.document) throw taken("volume");

    using lease = blobs.lease();
    const layer = blobs.create("disk", lease.id);
    const bytes = await formatLayer(blobs.path(layer), { size: sizeMiB * 2 ** 20, root: OPEN_DIRECTORY });
    blobs.written(layer);
    await transfers.publish(layer, this.#host.background.signal);
    const identity = { id: newId(), team, name, token: newToken(), createdAt: Date.now() };
    const document = {
      ...identity,
      sizeMiB: bytes / 2 ** 20,
      layers: [blobs.published(layer)],
      generation: 0,
      holders: [],
    };
    while (!(await documents.replace(version, document))) {
      version = await documents.byName({ team, name });
      if (version.document?.id === document.id) break;
      if (version.document) throw taken("volume");
    }
    return describe(document);
  }

  /** Newest first. */
  async list({ team }: { readonly team?: string } = {}): Promise<VolumeInfo[]> {
    return (await this.#ledger.documents.all(team)).sort((a, b) => b.createdAt - a.createdAt).map(describe);
  }

  async find(id: string): Promise<VolumeInfo | undefined> {
    const { document } = await this.#ledger.documents.byId(id);
    return document && describe(document);
  }

  /** It is refused while a sandbox, running or paused, has the volume mounted. */
  delete(id: string): Promise<void> {
    return this.#ledger.turns.run(id, async () => {
      if (!(await this.find(id))) throw volumeNotFound(id);
      await this.#ledger.releaseEnded(id);
      await this.#ledger.change(id, ({ name, holders }) => {
        if (holders.length > 0) throw volumeHeld(name, holders, "Unmount it there, or kill that sandbox.");
        return undefined;
      });
      await this.#helpers.retire(id, { force: true });
      this.#host.store.checkouts.delete(id);
    });
  }

  /** Takes a volume from a server that is gone for good, and from its sandboxes. What that had not published is lost. */
  release(id: string): Promise<void> {
    const { serverId } = this.#host.store.repository;
    return this.#ledger.turns.run(id, async () => {
      if (!(await this.find(id))) throw volumeNotFound(id);
      await this.#ledger.change(id, (document) => ({
        ...document,
        holders: document.holders.filter(({ server }) => server === serverId),
        openOn: document.openOn === serverId ? serverId : undefined,
      }));
    });
  }

  /**
   * Frees all that a fenced server held, which can then publish none of it. Call it once that server's paused sandboxes
   * are adopted, and before any that ran is restored. It may be repeated.
   */
  releaseServer(serverId: string, fateOf: FateOf): Promise<void> {
    return releaseServer(this.#host, this.#ledger, serverId, fateOf);
  }

  /** For a server that finds itself fenced, once its sandboxes' VMs are gone: drops all that it has not published. */
  async abandon(): Promise<void> {
    await this.#helpers[Symbol.asyncDispose]();
    await abandon(this.#host, this.#ledger);
  }

  /** From now on, a volume is taken or published only if `check` passes. It must fail once this server is fenced. */
  guardWith(check: () => Promise<void> | void): void {
    this.#ledger.guard = check;
  }

  /** The server that writes the volume, or would wake its writer. Only that one can change its content. */
  async serverOf(volume: { readonly id: string } | VolumeName): Promise<string | undefined> {
    const { documents } = this.#ledger;
    if ("name" in volume && !isVolumeName(volume.name)) return undefined;
    const { document } = await ("id" in volume ? documents.byId(volume.id) : documents.byName(volume));
    return document?.openOn ?? document?.holders.find(({ readOnly }) => !readOnly)?.server;
  }

  /** Gives `work` the volume's files and the request's path in its plainest form, until it ends. */
  withFiles<T>(request: ContentRequest, work: (files: VolumeFiles, path: string) => Promise<T>): Promise<T> {
    return this.#content.use(request, work);
  }

  /** @internal Resolves when the repository has all that has reached the volumes so far. */
  async publishAll(): Promise<void> {
    await this.#helpers[Symbol.asyncDispose]();
    await this.#upkeep.publishAll();
  }

  /** @internal */
  async [Symbol.asyncDispose](): Promise<void> {
    await this.#ledger.turns.drained();
    await Promise.all([this.#helpers[Symbol.asyncDispose](), this.#workspaces[Symbol.asyncDispose]()]);
  }
}
