import type { Readable } from "node:stream";
import { GetObjectCommand, S3Client, S3ServiceException } from "@aws-sdk/client-s3";
import { rangeHeaders, rangeResponse, transientStatus } from "@varve/overlaybd/internal";
import { type RemoteBlob, RemoteError, TransientError } from "@varve/overlaybd/remote";
import { LRUCache } from "lru-cache";
import { quoted } from "../errors.ts";
import { type LayerLocation, layerIdentity } from "../location.ts";

type S3Location = Extract<LayerLocation, { type: "s3" }>;

const CLIENTS_MAX = 64;
/** The cache limits requests itself. The SDK's own limit of 50 would queue reads behind prefetches. */
const SOCKETS_MAX = 1024;

/** Makes blobs of objects in S3. */
export class S3Blobs implements Disposable {
  // A client that is dropped goes on serving its open blobs, and its idle connections time out.
  readonly #clients = new LRUCache<string, S3Client>({ max: CLIENTS_MAX });

  blob(location: S3Location): RemoteBlob {
    const { bucket, key, size } = location;
    const client = this.#client(location);
    const name = `s3://${bucket}/${key}`;
    return {
      id: layerIdentity(location),
      name,
      server: location.endpoint ?? "s3",
      size,
      async request(position, length, abortSignal) {
        const command = new GetObjectCommand({ Bucket: bucket, Key: key, Range: rangeHeaders(position, length).range });
        const output = await client.send(command, { abortSignal }).catch((error) => {
          throw translate(error, name);
        });
        const body = (output.Body as Readable).on("error", () => {});
        abortSignal.addEventListener("abort", () => body.destroy());
        const headers = { "content-range": output.ContentRange, "content-length": output.ContentLength?.toString() };
        return rangeResponse({ name, size }, position, {
          statusCode: output.$metadata.httpStatusCode ?? 200,
          headers,
          body,
        });
      },
    };
  }

  [Symbol.dispose](): void {
    for (const client of this.#clients.values()) client.destroy();
    this.#clients.clear();
  }

  #client({ endpoint, region, credentials }: S3Location): S3Client {
    const key = JSON.stringify([endpoint, region, credentials]);
    const client =
      this.#clients.get(key) ??
      new S3Client({
        endpoint,
        region: region ?? (process.env.AWS_REGION || "us-east-1"),
        // The SDK writes to this object.
        credentials: credentials && { ...credentials },
        forcePathStyle: endpoint !== undefined,
        followRegionRedirects: true,
        // Retries and their deadline are the cache's.
        maxAttempts: 1,
        responseChecksumValidation: "WHEN_REQUIRED",
        requestHandler: { httpAgent: { maxSockets: SOCKETS_MAX }, httpsAgent: { maxSockets: SOCKETS_MAX } },
      });
    this.#clients.set(key, client);
    return client;
  }
}

function translate(error: Error & Partial<Pick<S3ServiceException, "$response">>, name: string): Error {
  const passing = error.$response && transientStatus(error.$response);
  if (passing) return passing;
  if (["TimeoutError", "RequestTimeout", "ExpiredToken"].includes(error.name)) {
    return new TransientError(error.message, { cause: error });
  }
  if (!(error instanceof S3ServiceException) && error.name !== "CredentialsProviderError") return error;
  return new RemoteError("REMOTE_REFUSED", `${name}: ${error.name}: ${quoted(error.message)}`, { cause: error });
}
