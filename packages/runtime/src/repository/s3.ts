import { addAbortListener } from "node:events";
import { createReadStream } from "node:fs";
import { stat } from "node:fs/promises";
import {
  AbortMultipartUploadCommand,
  DeleteObjectCommand,
  GetObjectCommand,
  HeadObjectCommand,
  ListMultipartUploadsCommand,
  PutObjectCommand,
  paginateListObjectsV2,
  S3Client,
  S3ServiceException,
} from "@aws-sdk/client-s3";
import { Upload } from "@aws-sdk/lib-storage";
import { codeOf, messageOf } from "@varve/native/portable";
import type { LayerLocation } from "@varve/oci-lazy";
import { RuntimeError } from "../errors.ts";
import type { ObjectStore, StoredObject } from "./objects.ts";
import { isEndpoint, parseS3Address, S3_ADDRESS_FORM } from "./s3-address.ts";

const CONNECT_MS = 5000;
const SILENCE_MS = 30_000;
const PART_BYTES_MIN = 8 * 2 ** 20;
const PARTS_MAX = 10_000;
const CONFLICT_ATTEMPTS = 5;

const statusOf = (error: unknown): number | undefined =>
  error instanceof S3ServiceException ? error.$metadata.httpStatusCode : undefined;

/** `s3://BUCKET[/PREFIX][?endpoint=URL&region=NAME]`, with credentials from the AWS SDK's usual places. */
export class S3Store implements ObjectStore {
  readonly description: string;
  readonly offNode = true;
  readonly #client: S3Client;
  readonly #closed = new AbortController();
  readonly #bucket: string;
  readonly #prefix: string;
  readonly #server: { readonly endpoint?: string; readonly region: string };

  constructor(address: string) {
    const parsed = parseS3Address(address);
    const { env } = process;
    const endpoint = parsed?.endpoint ?? env.AWS_ENDPOINT_URL_S3 ?? env.AWS_ENDPOINT_URL;
    if (!parsed || (endpoint && !isEndpoint(endpoint))) {
      throw new RuntimeError(
        "BAD_REQUEST",
        `Give an S3 repository as ${S3_ADDRESS_FORM}, and its credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.`,
      );
    }
    const region = parsed.region ?? env.AWS_REGION ?? env.AWS_DEFAULT_REGION ?? "us-east-1";
    const folders = parsed.prefix.split("/").filter(Boolean);
    this.#bucket = parsed.bucket;
    this.#prefix = folders.map((folder) => `${folder}/`).join("");
    this.#server = endpoint ? { endpoint, region } : { region };
    this.description = `s3://${[this.#bucket, ...folders].join("/")}`;
    this.#client = new S3Client({
      ...this.#server,
      forcePathStyle: Boolean(endpoint),
      requestHandler: { connectionTimeout: CONNECT_MS, socketTimeout: SILENCE_MS },
      // Many servers that speak S3 refuse the SDK's newer checksums.
      requestChecksumCalculation: "WHEN_REQUIRED",
      responseChecksumValidation: "WHEN_REQUIRED",
    });
  }

  async get(key: string): Promise<Buffer | undefined> {
    try {
      const { Body } = await this.#client.send(new GetObjectCommand(this.#object(key)), this.#options());
      return Buffer.from((await Body?.transformToByteArray()) ?? []);
    } catch (error) {
      return error instanceof Error && error.name === "NoSuchKey" ? undefined : this.#fail(error);
    }
  }

  has(key: string): Promise<boolean> {
    return this.#client.send(new HeadObjectCommand(this.#object(key)), this.#options()).then(
      () => true,
      (error) => (statusOf(error) === 404 ? false : this.#fail(error)),
    );
  }

  async put(key: string, bytes: Uint8Array): Promise<void> {
    await this.#guard(this.#client.send(new PutObjectCommand({ ...this.#object(key), Body: bytes }), this.#options()));
  }

  async putIfAbsent(key: string, bytes: Uint8Array): Promise<boolean> {
    for (let attempt = 1; ; attempt++) {
      try {
        const command = new PutObjectCommand({ ...this.#object(key), Body: bytes, IfNoneMatch: "*" });
        await this.#client.send(command, this.#options());
        return true;
      } catch (error) {
        if (statusOf(error) === 412) return false;
        // 409 says that another write of the key is under way, and not yet who wins.
        if (statusOf(error) !== 409 || attempt === CONFLICT_ATTEMPTS) this.#fail(error);
      }
    }
  }

  async putFile(key: string, path: string, signal?: AbortSignal): Promise<void> {
    signal?.throwIfAborted();
    const partSize = Math.max(PART_BYTES_MIN, Math.ceil((await stat(path)).size / PARTS_MAX));
    await using file = createReadStream(path, { highWaterMark: 2 ** 20 });
    const upload = new Upload({ client: this.#client, params: { ...this.#object(key), Body: file }, partSize });
    using _abort = signal && addAbortListener(signal, () => void upload.abort());
    await this.#guard(upload.done());
  }

  async delete(key: string): Promise<void> {
    await this.#guard(this.#client.send(new DeleteObjectCommand(this.#object(key)), this.#options()));
  }

  async list(folder: string): Promise<StoredObject[]> {
    const found: StoredObject[] = [];
    const input = { Bucket: this.#bucket, Prefix: this.#prefix + folder };
    try {
      for await (const page of paginateListObjectsV2({ client: this.#client }, input, this.#options())) {
        for (const { Key = "", Size = 0, LastModified } of page.Contents ?? []) {
          found.push({ key: Key.slice(this.#prefix.length), size: Size, modifiedAt: Number(LastModified) });
        }
      }
    } catch (error) {
      this.#fail(error);
    }
    return found;
  }

  /** Takes one page of a thousand. A later collection takes the rest. */
  async removeAbandoned(time: number): Promise<void> {
    const listing = new ListMultipartUploadsCommand({ Bucket: this.#bucket, Prefix: `${this.#prefix}blobs/` });
    const { Uploads = [] } = await this.#guard(this.#client.send(listing, this.#options()));
    for (const { Key, UploadId, Initiated } of Uploads) {
      if (!(Number(Initiated) < time)) continue;
      const abort = new AbortMultipartUploadCommand({ Bucket: this.#bucket, Key, UploadId });
      await this.#guard(this.#client.send(abort, this.#options()));
    }
  }

  locate(key: string, { digest, size }: { digest: string; size: number }): LayerLocation {
    // The daemon may have been started with another environment, or before the keys changed.
    const { AWS_ACCESS_KEY_ID: accessKeyId, AWS_SECRET_ACCESS_KEY: secretAccessKey, AWS_SESSION_TOKEN } = process.env;
    const credentials =
      accessKeyId && secretAccessKey ? { accessKeyId, secretAccessKey, sessionToken: AWS_SESSION_TOKEN } : undefined;
    return { type: "s3", bucket: this.#bucket, key: this.#prefix + key, digest, size, ...this.#server, credentials };
  }

  [Symbol.dispose](): void {
    this.#closed.abort();
    this.#client.destroy();
  }

  #object(key: string): { Bucket: string; Key: string } {
    return { Bucket: this.#bucket, Key: this.#prefix + key };
  }

  /** A signal for each request, as the SDK's listeners would pile up on a shared one. */
  #options(): { abortSignal: AbortSignal } {
    return { abortSignal: AbortSignal.any([this.#closed.signal]) };
  }

  #guard<T>(request: Promise<T>): Promise<T> {
    return request.catch((error) => this.#fail(error));
  }

  #fail(cause: unknown): never {
    const refusal = cause instanceof S3ServiceException ? `it answered ${statusOf(cause)} ${cause.name}` : undefined;
    const reason = refusal ?? (messageOf(cause) || codeOf(cause));
    const message = `The repository ${this.description} cannot be used: ${reason}. Check its server, bucket and credentials.`;
    throw new RuntimeError("REPOSITORY_FAILED", message, { cause });
  }
}
