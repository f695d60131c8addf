import type { RemoteBlob } from "@varve/overlaybd/remote";
import { LRUCache } from "lru-cache";
import type { RemoteLocation } from "../location.ts";
import type { Repository } from "../registry/repository.ts";
import type { Transport } from "../registry/transport.ts";
import type { S3Blobs } from "./s3.ts";

const REPOSITORIES_MAX = 256;

/** Turns locations into blobs that share connections and logins. Each client is loaded when it is first needed. */
export class RemoteBlobs implements AsyncDisposable {
  readonly #repositories = new LRUCache<string, Repository>({ max: REPOSITORIES_MAX });
  readonly #cleanup = new AsyncDisposableStack();
  #transport: Transport | undefined;
  #s3: S3Blobs | undefined;

  async blob(location: RemoteLocation): Promise<RemoteBlob> {
    if (location.type === "s3") {
      const { S3Blobs } = await import("./s3.ts");
      this.#s3 ??= this.#cleanup.use(new S3Blobs());
      return this.#s3.blob(location);
    }
    const { Transport } = await import("../registry/transport.ts");
    const { Repository } = await import("../registry/repository.ts");
    this.#transport ??= this.#cleanup.use(new Transport());
    const key = JSON.stringify([location.registry, location.repository, location.access]);
    const repository = this.#repositories.get(key) ?? new Repository(this.#transport, location);
    this.#repositories.set(key, repository);
    return repository.blob(location);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.#cleanup.disposeAsync();
  }
}
